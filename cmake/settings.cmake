# Language level, warnings and output folders, for every target.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Designated initialisers that leave fields at their defaults are this project's way to pass options.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

if(ATTND_SANITIZE)
  # gRPC's and Abseil's headers change their classes' layout under a sanitizer, and their libraries were built with none.
  add_compile_options(-fsanitize=${ATTND_SANITIZE} -fno-sanitize-recover=all -Og -g1 -D_GLIBCXX_ASSERTIONS
                      -U__SANITIZE_ADDRESS__ -U__SANITIZE_THREAD__)
  add_link_options(-fsanitize=${ATTND_SANITIZE})
endif()

find_package(Threads REQUIRED)
