# Sets ATTND_WITH_CUDA, and enables the language where there is an nvcc that can build the kernel.

set(ATTND_WITH_CUDA OFF)
if(ATTND_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(ATTND_CUDA AND CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES OFF) # CMake 3.25 cannot spell 90a
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # loads the driver on first use, so the programs start without one
  enable_language(CUDA)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # CMake 3.25.1 does not know that nvcc has C++20
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    block(PROPAGATE CUDAToolkit_VERSION_MAJOR)
      set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24) # or CMake 3.25.1 fails without nvToolsExt, which CUDA 13 lacks
      find_package(CUDAToolkit REQUIRED)
    endblock()
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>")
    set(ATTND_WITH_CUDA ON)
  endif()
endif()
if(NOT ATTND_WITH_CUDA)
  message(NOTICE "attnd: leaving out the CUDA backend, which needs nvcc 12.8 or later and ATTND_CUDA=ON")
endif()
