add_library(attnd_client STATIC
  client.cc copy.cc copy_plan.cc errors.cc layers.cc stream.cc tensor.cc
  channel/connection.cc channel/lane_channel.cc channel/rpc.cc channel/transfer.cc
  session/call.cc session/call_queue.cc session/lease.cc session/transport.cc)
attnd_folder(attnd_client)
target_link_libraries(attnd_client
  PUBLIC attnd_proto $<BUILD_INTERFACE:attnd_common>
  PRIVATE attnd_channel attnd_lane_link Threads::Threads)

if(NOT ATTND_PROGRAMS)
  return()
endif()
find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(attnd_safetensors STATIC safetensors.cc)
target_link_libraries(attnd_safetensors PUBLIC attnd_client PRIVATE fmt::fmt nlohmann_json::nlohmann_json)

add_executable(attnctl
  attnctl/load.cc attnctl/main.cc attnctl/manage.cc attnctl/move.cc attnctl/run.cc attnctl/smoke.cc attnctl/status.cc
  attnctl/temporary_session.cc attnctl/top.cc)
target_link_libraries(attnctl PRIVATE
  attnd_channel attnd_safetensors CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
set_property(SOURCE attnctl/main.cc PROPERTY COMPILE_DEFINITIONS ATTND_VERSION="${PROJECT_VERSION}")
