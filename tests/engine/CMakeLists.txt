# The runtime and a backend, tested together through runtime/engine.h.
add_library(attnd_test_harness STATIC
  harness/call.cc harness/checks.cc harness/model.cc harness/request.cc harness/scheduler.cc harness/setup.cc)
attnd_folder(attnd_test_harness)
target_link_libraries(attnd_test_harness PUBLIC attnd_runtime attnd_test_support)
set_source_files_properties(harness/call.cc harness/checks.cc PROPERTIES COMPILE_OPTIONS -O3)

add_executable(attnd-tests
  attention/decode_test.cc attention/extend_test.cc attention/invariance_test.cc attention/large_test.cc
  attention/layout_test.cc attention/numbers_test.cc attention/options_test.cc attention/reference_test.cc
  attention/sharing_test.cc attention/transformer_test.cc
  cache/limits_test.cc cache/packing_test.cc cache/pages_test.cc cache/refusals_test.cc cache/repeats_test.cc
  cache/storage_test.cc cache/undoing_test.cc
  queue/late_test.cc queue/lifecycle_test.cc queue/look_ahead_test.cc queue/ring_test.cc queue/tensors_test.cc
  queue/traffic_test.cc)
target_link_libraries(attnd-tests PRIVATE attnd_test_harness)
if(ATTND_WITH_CUDA)
  target_sources(attnd-tests PRIVATE queue/streams_test.cc)
  target_link_libraries(attnd-tests PRIVATE CUDA::cudart_static)
endif()
target_compile_options(attnd-tests PRIVATE -Og) # the cases compile faster, and the harness does the heavy work
attnd_test_each_backend(attnd-tests)

# The example in docs/library.md must build, and print what that page says.
set(page ${PROJECT_SOURCE_DIR}/docs/library.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
string(REGEX MATCH "```cpp\n([^`]+)```\n\n```text\n([^`]+)```" example "${text}")
set(source "${CMAKE_MATCH_1}")
string(REGEX REPLACE "[][.]" "\\\\\\0" printed "${CMAKE_MATCH_2}")
file(CONFIGURE OUTPUT library_example.cc CONTENT "@source@" @ONLY)

add_executable(attnd-library-example ${CMAKE_CURRENT_BINARY_DIR}/library_example.cc)
target_link_libraries(attnd-library-example PRIVATE attnd_runtime)
add_test(NAME library-example COMMAND attnd-library-example)
set_tests_properties(library-example PROPERTIES PASS_REGULAR_EXPRESSION "${printed}" RESOURCE_LOCK cuda TIMEOUT 60)
