# abi/ and backend.h: what the runtime and the two backends agree on.
add_library(attnd_abi INTERFACE)
attnd_folder(attnd_abi)

add_subdirectory(cpu)
add_subdirectory(cuda)

add_library(attnd_kernels INTERFACE)
target_link_libraries(attnd_kernels INTERFACE attnd_cpu attnd_cuda)
