find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)

# The command line alone, without gRPC, so that tests can read it without starting a daemon.
add_library(attnd_flags STATIC flags.cc model_config.cc)
attnd_folder(attnd_flags)
target_link_libraries(attnd_flags PUBLIC attnd_runtime spdlog::spdlog PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)

add_executable(attnd address.cc lane.cc lanes.cc main.cc screen.cc service.cc status.cc step_stream.cc steps.cc wire.cc)
target_link_libraries(attnd PRIVATE attnd_flags attnd_lane attnd_proto gRPC::grpc++_reflection)
