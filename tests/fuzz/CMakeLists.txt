# libFuzzer programs, built with Clang by `./dev fuzz`.
function(attnd_fuzzer name)
  add_executable(fuzz-${name} ${name}.cc)
  attnd_folder(fuzz-${name})
  target_link_libraries(fuzz-${name} PRIVATE ${ARGN})
  target_link_options(fuzz-${name} PRIVATE -fsanitize=fuzzer)
endfunction()

find_package(spdlog REQUIRED)

attnd_fuzzer(flags attnd_flags)
attnd_fuzzer(lane attnd_server)
attnd_fuzzer(requests attnd_server)
attnd_fuzzer(safetensors attnd_safetensors)
attnd_fuzzer(saved_cache attnd_runtime spdlog::spdlog)
