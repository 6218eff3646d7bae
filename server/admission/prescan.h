// A first pass over a request's bytes, which allocates nothing. Parsing can make a message fifty times its size, and
// keeps what the contract does not define.
#pragma once

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>

#include <optional>

#include "attnd/runtime/config.h"
#include "attnd/runtime/step.h"

namespace attnd::server {

struct Prescanned {
  uint64_t list_bytes = 0;  // a bound on what the parsed message and its checks take beside its own bytes
  Handle handle{};
};

// Gives nothing if the bytes are not a message at all. Throws Refused for an unknown field or enum value at any depth,
// and for lists that are far beyond what the limits could allow.
std::optional<Prescanned> prescan(google::protobuf::io::CodedInputStream& bytes,
                                  const google::protobuf::Descriptor& type, const Limits& limits);

}  // namespace attnd::server
