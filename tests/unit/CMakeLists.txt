# The runtime's parts and the ABI's arithmetic, each by itself, with no engine.
find_package(spdlog REQUIRED)

add_executable(attnd-unit-tests
  abort_test.cc arena_test.cc copy_pacer_test.cc ops_test.cc parallel_planner_test.cc plan_replay.cc planner_test.cc pool_test.cc
  ring_writer_test.cc ring_test.cc sequence_table_test.cc)
attnd_folder(attnd-unit-tests)
target_link_libraries(attnd-unit-tests PRIVATE attnd_runtime attnd_test_support spdlog::spdlog)
target_compile_options(attnd-unit-tests PRIVATE -O0) # the cases compile faster, and the replay does the heavy work
set_source_files_properties(parallel_planner_test.cc plan_replay.cc PROPERTIES COMPILE_OPTIONS -O2)

add_test(NAME attnd-unit-tests COMMAND attnd-unit-tests)
set_tests_properties(attnd-unit-tests PROPERTIES ENVIRONMENT ATTND_BACKEND=cpu LABELS cpu TIMEOUT 300)
