find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
attnd_find(prometheus-cpp prometheus-cpp-dev GLOBAL)
find_package(spdlog REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(systemd REQUIRED IMPORTED_TARGET libsystemd)

# The command line alone, without gRPC, so that tests can read it without starting a daemon.
add_library(attnd_flags STATIC flags.cc model_config.cc model_layers.cc model_settings.cc quote.cc)
attnd_folder(attnd_flags)
target_link_libraries(attnd_flags PUBLIC attnd_runtime spdlog::spdlog PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)

set(root ${PROJECT_BINARY_DIR}/include/attnd_standard)
set(out ${root}/attnd/server)
file(MAKE_DIRECTORY ${out})
add_custom_command(
  OUTPUT ${out}/standard.pb.cc ${out}/standard.pb.h
  COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${out} standard.proto
  DEPENDS standard.proto
  VERBATIM)
add_library(attnd_standard STATIC ${out}/standard.pb.cc)
target_include_directories(attnd_standard SYSTEM PUBLIC ${root})
target_link_libraries(attnd_standard PUBLIC protobuf::libprotobuf)

# The rest, which tests and fuzzers link too.
add_library(attnd_server STATIC
  access.cc budget.cc call.cc call_threads.cc capacity.cc connections.cc cost.cc exposer.cc flow_window.cc
  grpc_server.cc host_limits.cc inflow.cc intake.cc lane.cc
  lanes.cc listener.cc logging.cc metrics.cc screen.cc service.cc standard.cc status.cc step_stream.cc trimmer.cc
  turns.cc uploads.cc wire.cc)
target_link_libraries(attnd_server
  PUBLIC attnd_flags attnd_lane attnd_proto prometheus-cpp::core
  PRIVATE attnd_channel attnd_standard OpenSSL::Crypto)

add_executable(attnd main.cc)
target_link_libraries(attnd PRIVATE attnd_channel attnd_server PkgConfig::systemd)
