# What both ends of a gRPC connection need beside the contract.
attnd_find(OpenSSL libssl-dev GLOBAL)

add_library(attnd_channel STATIC after_fork.cc grpc_log.cc secrets.cc start.cc)
attnd_folder(attnd_channel)
target_link_libraries(attnd_channel PRIVATE $<BUILD_INTERFACE:attnd_common> attnd_proto OpenSSL::Crypto)
