// A lane is memory that the daemon shares with one client, which carries steps as a stream would.
//
// The client connects to a Unix socket and is sent a Welcome, with the memory's descriptor. From then on the socket
// only wakes an end that sleeps, and closes the lane. The memory is a Header, and then space that the client lays out.
// At first, the space begins with the 8 bytes of the daemon's DescribeResponse.instance.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attnd/proto/lane/bell.h"

namespace attnd::lane {

constexpr uint64_t kVersion = 0x0100'656E'616C'6461;  // "adlane", 0, 1
constexpr uint32_t kSlots = 32;
constexpr uint64_t kAlignment = 128;  // of extents, and of the tensors in them

constexpr uint64_t aligned(uint64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

struct Welcome {
  uint64_t version;
  uint64_t bytes;  // of the memory; 0, with no descriptor, if every lane is taken
};

// Part of the space behind the header.
struct Extent {
  uint64_t offset;
  uint64_t bytes;
};

struct alignas(64) Request {
  Extent message;  // an AppendAttendRequest
  Extent inputs;   // what its tensors' offsets count from
  Extent results;  // likewise for the reply's
  // How many refusals the client knows of. A step that was sent behind one that it did not is skipped.
  uint64_t refusals;
};

enum class Outcome : uint32_t {
  kDone,     // the note is an AppendAttendResponse
  kRefused,  // the note is the refusal's message
  kSkipped,
  kUnknown,  // the backend failed, and the note says how
};

struct alignas(64) Answer {
  Outcome outcome;
  uint32_t status;  // a refusal's gRPC code
  char reason[20];  // and its reason, padded with zeros
  uint32_t note_bytes;
  char note[480];
};

// Step n has slot n % kSlots, until the client has read its answer.
struct Header {
  Bell requested;
  Bell answered;
  Request requests[kSlots];
  Answer answers[kSlots];
};

static_assert(sizeof(Header) % kAlignment == 0);

}  // namespace attnd::lane
