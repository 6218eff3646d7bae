// A first pass over a request's bytes, which allocates nothing. Parsing can make a message fifty times its size, and
// keeps what the contract does not define.
#pragma once

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>

#include "attnd/runtime/config.h"

namespace attnd::server {

// Throws Refused for an unknown field or enum value at any depth, and for rows far beyond the limit. False if the bytes
// are not a message at all.
[[nodiscard]] bool screen(google::protobuf::io::CodedInputStream& bytes, const google::protobuf::Descriptor& type,
                          const Limits& limits);

}  // namespace attnd::server
