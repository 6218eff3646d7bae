# What the runtime and the client both need.
add_library(attnd_common INTERFACE)
attnd_folder(attnd_common)
