# Tests that start attnd and attnctl, which must lie beside the test program.
find_package(nlohmann_json REQUIRED)

add_executable(attnd-daemon-tests
  lane_test.cc metrics_test.cc soak_test.cc
  admission/overload_test.cc admission/queue_test.cc admission/uploads_test.cc
  client/attnctl_test.cc client/session_test.cc
  config/flags_test.cc config/model_flag_test.cc
  harness/chat.cc harness/process.cc harness/scheduler.cc
  host/cache_file_test.cc host/cgroup_test.cc host/files_test.cc host/lifecycle_test.cc
  rpc/access_test.cc rpc/refusal_test.cc rpc/service_test.cc rpc/standard_test.cc rpc/storage_test.cc
  rpc/stream_test.cc)
attnd_folder(attnd-daemon-tests)
target_link_libraries(attnd-daemon-tests PRIVATE
  attnd_test_support attnd_server attnd_safetensors nlohmann_json::nlohmann_json)
target_compile_options(attnd-daemon-tests PRIVATE -Og) # as quick to compile as -O0, and half the size
add_dependencies(attnd-daemon-tests attnd attnctl)
attnd_test_each_backend(attnd-daemon-tests)
