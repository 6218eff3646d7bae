# Tests that start attnd and attnctl, which must lie beside the test program.
find_package(nlohmann_json REQUIRED)

add_executable(attnd-daemon-tests
  access_test.cc attnctl_test.cc cgroup_test.cc files_test.cc flags_test.cc lane_test.cc lifecycle_test.cc
  metrics_test.cc model_flag_test.cc overload_test.cc process.cc queue_test.cc refusal_test.cc scheduler.cc
  service_test.cc session_test.cc soak_test.cc standard_test.cc stream_test.cc uploads_test.cc)
attnd_folder(attnd-daemon-tests)
target_link_libraries(attnd-daemon-tests PRIVATE
  attnd_test_support attnd_server attnd_safetensors nlohmann_json::nlohmann_json)
target_compile_options(attnd-daemon-tests PRIVATE -O0) # the time goes in compiling these, not in running them
add_dependencies(attnd-daemon-tests attnd attnctl)
attnd_test_each_backend(attnd-daemon-tests)
