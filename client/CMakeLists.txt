find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(attnd_client STATIC client.cc stream.cc tensor.cc)
attnd_folder(attnd_client)
target_link_libraries(attnd_client PUBLIC attnd_proto)

add_library(attnd_safetensors STATIC safetensors.cc)
target_link_libraries(attnd_safetensors PUBLIC attnd_client PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
