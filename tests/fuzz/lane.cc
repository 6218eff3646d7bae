// An input is XORed over a lane's request slot and its message, which start as a step that would be accepted.
#include "attnd/server/lane/lane.h"

#include <sys/socket.h>

#include <thread>

#include "attnd/tests/fuzz/target.h"

namespace attnd::fuzz {
namespace {

constexpr uint64_t kLaneBytes = 64 << 10;
constexpr uint64_t kMessageRoom = 1024;

v1::AppendAttendRequest valid_step(Handle handle) {
  v1::AppendAttendRequest step;
  step.set_handle(static_cast<uint64_t>(handle));
  step.add_rows()->set_tokens(3);
  for (v1::Tensor* tensor : {step.mutable_q(), step.mutable_k(), step.mutable_v()}) {
    tensor->set_dtype(v1::DTYPE_BF16);
    for (const uint32_t extent : {3U, Target::kKvHeads, Target::kHeadDim}) tensor->add_shape(extent);
    tensor->mutable_in_lane()->set_offset(lane::kAlignment);
    tensor->mutable_in_lane()->set_bytes(2 * 3 * Target::kKvHeads * Target::kHeadDim);
  }
  return step;
}

void flip(std::span<std::byte> bytes, std::span<const std::byte>& input) {
  const size_t count = std::min(bytes.size(), input.size());
  for (size_t i = 0; i < count; ++i) bytes[i] ^= input[i];
  input = input.subspan(count);
}

void send_one(Target& target, Handle handle, std::span<const std::byte> input) {
  const bool is_valid = input.empty();
  std::array<int, 2> ends = {};
  require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "there are sockets");
  const lane::FileDescriptor socket(ends[0]);
  server::Lane served(target.admission, lane::FileDescriptor(ends[1]), kLaneBytes);
  const lane::Mapping mapping(lane::receive_welcome(socket).first, kLaneBytes);
  lane::Header& header = mapping.header();

  const v1::AppendAttendRequest step = valid_step(handle);
  require(step.SerializeToArray(mapping.space().data(), kMessageRoom), "the step fits");
  header.requests[0] = {{0, step.ByteSizeLong()}, {kMessageRoom, 8192}, {mapping.space().size() - 1024, 1024}};
  flip(std::as_writable_bytes(std::span(header.requests, 1)).first(offsetof(lane::Request, refusals)), input);
  flip(mapping.space().first(kMessageRoom), input);
  header.requested.ring(1, socket.get());

  const std::jthread thread([&](const std::stop_token& stop) { served.serve(stop); });
  require(header.answered.listen(0, socket.get(), std::chrono::seconds(20)) == lane::Heard::kRing,
          "there is an answer");
  const lane::Outcome outcome = header.answers[0].outcome;
  require(outcome == lane::Outcome::kDone || (outcome == lane::Outcome::kRefused && !is_valid), "it is run or refused");
}

}  // namespace
}  // namespace attnd::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  auto& target = attnd::fuzz::Target::shared();
  const attnd::Handle handle = target.engine.open("fuzzer").value().handle;
  attnd::fuzz::send_one(target, handle, std::as_bytes(std::span(data, size)));
  target.close(handle);
  return 0;
}
