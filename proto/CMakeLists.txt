# The wire contract, as "attnd/proto/attention.pb.h" and "attnd/proto/attention.grpc.pb.h".
set(packages "libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc")
attnd_find(Protobuf ${packages} GLOBAL)
attnd_find(gRPC ${packages} CONFIG GLOBAL)

set(root ${PROJECT_BINARY_DIR}/include/attnd_proto)
set(out ${root}/attnd/proto)
set(generated ${out}/attention.pb.cc ${out}/attention.pb.h ${out}/attention.grpc.pb.cc ${out}/attention.grpc.pb.h)
file(MAKE_DIRECTORY ${out})
add_custom_command(
  OUTPUT ${generated}
  COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${out} --grpc_out=${out}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> attention.proto
  DEPENDS attention.proto
  VERBATIM)

add_library(attnd_proto STATIC ${generated})
target_include_directories(attnd_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${root}>)
target_link_libraries(attnd_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
