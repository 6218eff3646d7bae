# The Python package. `cmake --install BUILD --component python --prefix DIR` leaves it in DIR/attnd.
attnd_find(Python python3-dev 3.10 COMPONENTS Interpreter Development.Module)
attnd_find(spdlog libspdlog-dev)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  native/engine.cc native/module.cc native/ops.cc native/session.cc native/step.cc)
attnd_folder(_native)
target_link_libraries(_native PRIVATE attnd_channel attnd_client attnd_runtime spdlog::spdlog)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL) # our CUDA runtime must not stand in for PyTorch's
add_custom_target(attnd_python ALL DEPENDS _native)

install(TARGETS _native LIBRARY DESTINATION attnd COMPONENT python EXCLUDE_FROM_ALL)
install(FILES attnd_vllm_plugin.py DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY attnd DESTINATION . COMPONENT python EXCLUDE_FROM_ALL PATTERN __pycache__ EXCLUDE)
