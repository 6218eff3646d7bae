cmake_minimum_required(VERSION 3.25)
project(attnd VERSION 0.1.0 LANGUAGES C CXX)

option(ATTND_CUDA "Build the CUDA backend, if nvcc is found" ON)
option(ATTND_GRPC "Build the daemon, the client and the benchmark, which need gRPC" ON)
option(ATTND_TESTS "Build the tests" ON)

include(cmake/settings.cmake)
include(cmake/folders.cmake)
include(cmake/cuda.cmake)

add_subdirectory(kernels)
add_subdirectory(runtime)
if(ATTND_GRPC)
  add_subdirectory(proto)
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
