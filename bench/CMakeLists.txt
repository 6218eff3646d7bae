find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)

# The cases, their data, the check and the timing, over the runtime library alone.
add_library(attnd_bench STATIC kernel/cases.cc kernel/check.cc kernel/in_process.cc kernel/timing.cc kernel/workload.cc)
attnd_folder(attnd_bench)
target_link_libraries(attnd_bench PUBLIC attnd_runtime attnd_reference Threads::Threads PRIVATE fmt::fmt)

add_executable(attnd-bench
  main.cc report.cc run.cc
  daemon/daemon.cc daemon/many_clients.cc daemon/messages.cc daemon/over_daemon.cc)
target_link_libraries(attnd-bench PRIVATE
  attnd_bench attnd_client attnd_lane CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json spdlog::spdlog)

add_executable(attnd-echo daemon/echo.cc)
target_link_libraries(attnd-echo PRIVATE attnd_proto)
add_dependencies(attnd-bench attnd-echo)

if(ATTND_WITH_CUDA)
  add_executable(attnd-plain-read kernel/plain_read.cu)
endif()

add_executable(attnd_bench_tests kernel/check_test.cc)
target_link_libraries(attnd_bench_tests PRIVATE attnd_bench attnd_test_support)

add_test(NAME bench.check COMMAND attnd_bench_tests)
add_test(NAME bench.tiny
  COMMAND attnd-bench tiny --backend cpu --mode back-to-back,round-trip,looking-ahead,wrong-guess,grpc,echo,lane,session,clients
          --duration 0)
set_tests_properties(bench.check bench.tiny PROPERTIES LABELS cpu RESOURCE_LOCK cpu TIMEOUT 300)
