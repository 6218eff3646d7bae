cmake_minimum_required(VERSION 3.25)
project(attnd VERSION 0.1.0 LANGUAGES NONE)

option(ATTND_CUDA "Build the CUDA backend, if nvcc is found" ON)
option(ATTND_GRPC "Build the daemon, the client and the benchmark, which need gRPC" ON)
option(ATTND_TESTS "Build the tests" ON)
option(ATTND_PYTHON "Build the Python package, which needs nanobind and grpcio-tools" OFF)
option(ATTND_UNITY "Compile each target that uses gRPC or Catch2 as one file" ON)
set(ATTND_SANITIZE "" CACHE STRING "What to give -fsanitize= for the host code")

include(cmake/packages.cmake)
include(cmake/settings.cmake)
include(cmake/folders.cmake)
include(cmake/cuda.cmake)

add_subdirectory(kernels)
add_subdirectory(runtime)
add_subdirectory(proto/lane)
add_subdirectory(client/lane)
if(ATTND_PYTHON)
  add_subdirectory(client/python)
endif()

# From here on, the libraries' headers take most of a file's time, in the compiler and in clang-tidy.
set(CMAKE_UNITY_BUILD ${ATTND_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
if(ATTND_GRPC)
  add_subdirectory(proto)
  add_subdirectory(proto/channel)
  add_subdirectory(server)
  add_subdirectory(client)
endif()
if(ATTND_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(ATTND_GRPC)
    add_subdirectory(bench) # checks its results against the tests' reference
  endif()
endif()
if(ATTND_GRPC)
  add_subdirectory(demo) # after enable_testing, as it has tests of its own
endif()

include(cmake/install.cmake)
