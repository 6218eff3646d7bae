find_package(fmt REQUIRED)

add_executable(attnd-demo main.cc)
target_link_libraries(attnd-demo PRIVATE attnd_client attnd_safetensors fmt::fmt)

add_test(NAME demo.passes COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run $<TARGET_FILE_DIR:attnd-demo>)
add_test(NAME demo.wrong_output COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/wrong_output_test $<TARGET_FILE_DIR:attnd-demo>)
set_tests_properties(demo.passes demo.wrong_output PROPERTIES
  ENVIRONMENT ATTND_BACKEND=cpu LABELS cpu RESOURCE_LOCK cpu TIMEOUT 300)
