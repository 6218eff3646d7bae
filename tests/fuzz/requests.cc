// An input is a series of calls on one name, each as the bytes of its request.
#include <fuzzer/FuzzedDataProvider.h>

#include "attnd/tests/fuzz/target.h"

namespace attnd::fuzz {
namespace {

struct PatientCaller final : server::Caller {
  bool is_gone() override { return false; }
};

// Chance would seldom make tensors that match the rows.
void fill(v1::Tensor& tensor, uint32_t tokens, uint32_t heads, uint32_t dim, char byte) {
  tensor.set_dtype(v1::DTYPE_BF16);
  tensor.clear_shape();
  for (const uint32_t extent : {tokens, heads, dim}) tensor.add_shape(extent);
  tensor.set_data(std::string(size_t{2} * tokens * heads * dim, byte));
}

// Nor whole keys. Each of the first bytes becomes one.
std::string stretch(const std::string& keys) {
  std::string whole;
  for (const char byte : keys.substr(0, 16)) whole.append(sizeof(PageKey), byte);
  return whole;
}

class Session {
 public:
  explicit Session(FuzzedDataProvider& input) : input_(input) {}
  ~Session() { target_.close(handle_); }

  void call() {
    before_ = state();
    try {
      server::Arrival arrival(caller_, 0);
      (this->*input_.PickValueInArray({&Session::step, &Session::read, &Session::fork, &Session::release,
                                       &Session::truncate, &Session::reserve, &Session::rename, &Session::keep_paths,
                                       &Session::publish, &Session::adopt, &Session::swap_out, &Session::extend}))(
          arrival);
    } catch (const server::Refused&) {
      require(state() == before_, "a refusal changes nothing");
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
    if (tokens >= 128) return request;
    const CacheConfig& cache = target_.admission.description().cache;
    const LayerConfig layer = cache.layer(request.layer() % cache.layers);
    if ((choice & 1) == 0) fill(*request.mutable_q(), tokens, layer.kv_heads * (1 + choice / 64), layer.head_dim, byte);
    if ((choice & 2) == 0) fill(*request.mutable_k(), tokens, layer.kv_heads, layer.head_dim, byte);
    if ((choice & 2) == 0 && !layer.latent) fill(*request.mutable_v(), tokens, layer.kv_heads, layer.v_dim, byte);
    return request;
  }

  template <typename Request>
  Request parse_with_keys(server::Arrival& arrival) {
    auto request = parse<Request>(arrival);
    if (!input_.ConsumeBool()) request.set_keys(stretch(request.keys()));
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

  void keep_paths(server::Arrival& arrival) {
    const auto request = parse<v1::KeepPathsRequest>(arrival);
    server::accepted(target_.engine.keep_paths(handle_, server::to_paths(request)));
  }

  void publish(server::Arrival& arrival) {
    const auto request = parse_with_keys<v1::PublishRequest>(arrival);
    server::accepted(target_.engine.publish(handle_, request.sequence(), server::to_keys(request.keys())));
  }

  void adopt(server::Arrival& arrival) {
    const auto request = parse_with_keys<v1::AdoptRequest>(arrival);
    server::accepted(target_.engine.adopt(handle_, request.sequence(), server::to_keys(request.keys())));
  }

  void swap_out(server::Arrival& arrival) {
    const auto request = parse<v1::SwapOutRequest>(arrival);
    server::accepted(target_.engine.swap_out(handle_, server::span_of(request.sequences())));
  }

  // Only a sequence that every layer has grown can be published, or have a path kept.
  void extend(server::Arrival& /*arrival*/) {
    v1::AppendAttendRequest request;
    v1::Row& row = *request.add_rows();
    row.set_sequence(input_.ConsumeIntegralInRange(0, 3));
    row.set_tokens(input_.ConsumeIntegralInRange(1, 20));
    row.set_at_end(true);
    const CacheConfig& cache = target_.admission.description().cache;
    for (uint32_t number = 0; number < cache.layers; ++number, before_ = state()) {
      const LayerConfig layer = cache.layer(number);
      request.set_layer(number);
      request.clear_v();
      fill(*request.mutable_k(), row.tokens(), layer.kv_heads, layer.head_dim, 1);
      if (!layer.latent) fill(*request.mutable_v(), row.tokens(), layer.kv_heads, layer.v_dim, 1);
      std::vector<Row> rows;
      server::Arrival own(caller_, 0);
      own.handle = handle_;
      target_.admission.submit(own, 0, server::to_step(request, rows));
    }
  }

  std::string state() {
    v1::ListSequencesResponse list = server::to_reply(target_.engine.list_sequences(handle_).value());
    for (v1::Sequence& sequence : *list.mutable_sequences()) sequence.clear_idle_milliseconds();
    return list.SerializeAsString() + std::to_string(target_.engine.describe().free_pages);
  }

  FuzzedDataProvider& input_;
  Target& target_ = input_.ConsumeBool() ? Target::mixed() : Target::shared();
  const Handle handle_ = target_.engine.open("fuzzer").value().handle;
  PatientCaller caller_;
  std::string before_;  // the state before the latest call
};

}  // namespace
}  // namespace attnd::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  attnd::fuzz::Session session(input);
  while (input.remaining_bytes() > 0) session.call();
  return 0;
}
