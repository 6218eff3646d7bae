find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
attnd_find(prometheus-cpp prometheus-cpp-dev GLOBAL)
find_package(spdlog REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(systemd REQUIRED IMPORTED_TARGET libsystemd)

# The command line alone, without gRPC, so that tests can read it without starting a daemon.
add_library(attnd_flags STATIC
  base/quote.cc
  config/flags.cc config/model_config.cc config/model_layers.cc config/model_settings.cc)
attnd_folder(attnd_flags)
target_link_libraries(attnd_flags PUBLIC attnd_runtime spdlog::spdlog PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)

set(root ${PROJECT_BINARY_DIR}/include/attnd_standard)
set(out ${root}/attnd/server/rpc)
file(MAKE_DIRECTORY ${out})
add_custom_command(
  OUTPUT ${out}/standard.pb.cc ${out}/standard.pb.h
  COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR}/rpc --cpp_out=${out} standard.proto
  DEPENDS rpc/standard.proto
  VERBATIM)
add_library(attnd_standard STATIC ${out}/standard.pb.cc)
target_include_directories(attnd_standard SYSTEM PUBLIC ${root})
target_link_libraries(attnd_standard PUBLIC protobuf::libprotobuf)

# The rest, which tests and fuzzers link too.
add_library(attnd_server STATIC
  admission/admission.cc admission/cost.cc admission/fair_queue.cc admission/memory_budget.cc admission/prescan.cc
  admission/wire.cc
  base/status.cc
  host/cache_file.cc host/heap_trim.cc host/host_limits.cc host/listener.cc
  lane/lane.cc lane/lanes.cc
  net/access.cc net/capacity.cc net/connections.cc net/flow_window.cc net/socket_reads.cc net/upload_limit.cc
  rpc/call.cc rpc/call_threads.cc rpc/grpc_server.cc rpc/service.cc rpc/standard.cc rpc/step_stream.cc
  rpc/transfers.cc
  telemetry/logging.cc telemetry/metrics.cc telemetry/metrics_server.cc)
target_link_libraries(attnd_server
  PUBLIC attnd_flags attnd_lane attnd_proto prometheus-cpp::core
  PRIVATE attnd_channel attnd_standard OpenSSL::Crypto)

add_executable(attnd main.cc)
target_link_libraries(attnd PRIVATE attnd_channel attnd_server PkgConfig::systemd)
