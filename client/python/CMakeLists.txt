# The Python package. `cmake --install BUILD --component python --prefix DIR` leaves it in DIR/attnd.
attnd_find(Python python3-dev 3.10 COMPONENTS Interpreter Development.Module)
attnd_find(spdlog libspdlog-dev)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS native/engine.cc native/lane.cc native/module.cc)
attnd_folder(_native)
target_link_libraries(_native PRIVATE attnd_lane_link attnd_runtime spdlog::spdlog)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL) # our CUDA runtime must not stand in for PyTorch's

# The contract as data, which any version of protobuf can load, unlike generated code.
set(contract ${PROJECT_SOURCE_DIR}/proto/attention.proto)
add_custom_command(
  OUTPUT attention.binpb
  COMMAND ${Python_EXECUTABLE} -m grpc_tools.protoc -I${PROJECT_SOURCE_DIR}/proto --descriptor_set_out=attention.binpb
          ${contract}
  DEPENDS ${contract}
  VERBATIM)
add_custom_target(attnd_python ALL DEPENDS attention.binpb _native)

install(TARGETS _native LIBRARY DESTINATION attnd COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/attention.binpb DESTINATION attnd COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY attnd DESTINATION . COMPONENT python EXCLUDE_FROM_ALL PATTERN __pycache__ EXCLUDE)
