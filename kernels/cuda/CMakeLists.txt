add_library(attnd_cuda STATIC absent.cc)
target_link_libraries(attnd_cuda PUBLIC attnd_abi)
