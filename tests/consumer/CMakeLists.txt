# Another project, which tests/python/packages/test_find_package.py builds against an installed attnd.
cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

find_package(attnd 0.1 REQUIRED)

add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE attnd::client attnd::runtime)
