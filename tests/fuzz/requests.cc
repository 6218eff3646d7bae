// An input is a series of calls on one name, each as the bytes of its request.
#include <fuzzer/FuzzedDataProvider.h>

#include "attnd/tests/fuzz/target.h"

namespace attnd::fuzz {
namespace {

struct PatientCaller final : server::Caller {
  bool is_gone() override { return false; }
};

// Chance would seldom make tensors that match the rows.
void fill(v1::Tensor& tensor, uint32_t tokens, uint32_t heads, char byte) {
  tensor.set_dtype(v1::DTYPE_BF16);
  tensor.clear_shape();
  for (const uint32_t extent : {tokens, heads, Target::kHeadDim}) tensor.add_shape(extent);
  tensor.set_data(std::string(size_t{2} * tokens * heads * Target::kHeadDim, byte));
}

class Session {
 public:
  explicit Session(FuzzedDataProvider& input) : input_(input) {}
  ~Session() { target_.close(handle_); }

  void call() {
    const std::string before = state();
    try {
      server::Arrival arrival(caller_, 0);
      (this->*input_.PickValueInArray({&Session::step, &Session::read, &Session::fork, &Session::release,
                                       &Session::truncate, &Session::reserve, &Session::rename}))(arrival);
    } catch (const server::Refused&) {
      require(state() == before, "a refusal changes nothing");
    }
  }

 private:
  template <typename Request>
  Request parse(server::Arrival& arrival) {
    std::string bytes = input_.ConsumeRandomLengthString();
    arrival.bytes = bytes.size();
    Request request;
    target_.admission.parse(arrival, bytes, request);
    arrival.handle = handle_;
    return request;
  }

  v1::AppendAttendRequest parse_step(server::Arrival& arrival) {
    auto request = parse<v1::AppendAttendRequest>(arrival);
    uint32_t tokens = 0;
    for (const v1::Row& row : request.rows()) tokens += row.tokens();
    const auto choice = input_.ConsumeIntegral<uint8_t>();
    const auto byte = static_cast<char>(choice);
    if (tokens < 128 && (choice & 1) == 0)
      fill(*request.mutable_q(), tokens, Target::kKvHeads * (1 + choice / 64), byte);
    if (tokens < 128 && (choice & 2) == 0) fill(*request.mutable_k(), tokens, Target::kKvHeads, byte);
    if (tokens < 128 && (choice & 2) == 0) fill(*request.mutable_v(), tokens, Target::kKvHeads, byte);
    return request;
  }

  void step(server::Arrival& arrival) {
    const v1::AppendAttendRequest request = parse_step(arrival);
    std::vector<Row> rows;
    server::SubmittedStep submitted = target_.admission.submit(arrival, request.call(), server::to_step(request, rows));
    const Outputs& outputs = target_.admission.finish(submitted);
    require(server::serialize_step_reply(outputs, nullptr).Length() <= server::reply_bytes(outputs),
            "a reply is no larger than was allowed for");
  }

  void read(server::Arrival& arrival) {
    const CacheRead read = server::to_cache_read(parse<v1::ReadCacheRequest>(arrival));
    target_.admission.submit(arrival, read);
  }

  void fork(server::Arrival& arrival) {
    const auto request = parse<v1::ForkRequest>(arrival);
    const auto length = request.has_length() ? std::optional(request.length()) : std::nullopt;
    server::accepted(target_.engine.fork(handle_, request.source(), server::span_of(request.targets()), length));
  }

  void release(server::Arrival& arrival) {
    const auto request = parse<v1::ReleaseRequest>(arrival);
    server::accepted(target_.engine.release(handle_, server::span_of(request.sequences())));
  }

  void truncate(server::Arrival& arrival) {
    const auto request = parse<v1::TruncateRequest>(arrival);
    server::accepted(target_.engine.truncate(handle_, server::to_truncation(request)));
  }

  void reserve(server::Arrival& arrival) {
    const v1::AppendAttendRequest request = parse_step(arrival);
    std::vector<Row> rows;
    const auto step = request.rows().empty() ? std::nullopt : std::optional(server::to_step(request, rows));
    server::accepted(target_.engine.reserve(handle_, step));
  }

  void rename(server::Arrival& arrival) {
    server::accepted(target_.engine.rename(handle_, parse<v1::RenameRequest>(arrival).name()));
  }

  std::string state() {
    return server::to_reply(target_.engine.list_sequences(handle_).value()).SerializeAsString() +
           std::to_string(target_.engine.describe().free_pages);
  }

  FuzzedDataProvider& input_;
  Target& target_ = Target::shared();
  const Handle handle_ = target_.engine.open("fuzzer").value().handle;
  PatientCaller caller_;
};

}  // namespace
}  // namespace attnd::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  attnd::fuzz::Session session(input);
  while (input.remaining_bytes() > 0) session.call();
  return 0;
}
