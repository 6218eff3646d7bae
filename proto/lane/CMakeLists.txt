# What the two ends of a lane agree on, besides the contract's messages. It needs neither gRPC nor protobuf.
add_library(attnd_lane STATIC bell.cc posix.cc)
attnd_folder(attnd_lane)
