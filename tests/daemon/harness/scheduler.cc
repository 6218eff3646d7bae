#include "attnd/tests/daemon/harness/scheduler.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/impl/client_unary_call.h>
#include <grpcpp/support/byte_buffer.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "attnd/tests/reference/attention.h"
#include "attnd/tests/reference/formats.h"

namespace attnd::testing {
namespace {

constexpr size_t kTokenSize = size_t{kKvHeads} * kHeadDim;

std::atomic<uint64_t> schedulers_made = 0;

void require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error("a wrong reply: " + what);
}

std::vector<float> token_of(const v1::Tensor& tensor, uint32_t index) {
  return client::decode(client::slice(tensor, index, 1));
}

std::vector<float> rotated(std::vector<float> token, const Step& step, const v1::Row& row, uint32_t index) {
  const v1::Rope& rope = step.options().rope();
  const uint32_t first = row.has_rope_position() ? row.rope_position() : row.position();
  const std::vector<float> inv_freq(rope.inv_freq().begin(), rope.inv_freq().end());
  reference::rotate(token, kHeadDim, first + index,
                    {inv_freq, rope.interleaved(), rope.has_magnitude() ? rope.magnitude() : 1});
  return token;
}

std::vector<float> as_stored(std::vector<float> token, v1::DType cache, float scale) {
  if (cache != v1::DTYPE_FP8_E4M3) scale = 1;
  for (float& value : token) value = reference::rounded(value / scale, reference::format_of(cache)) * scale;
  return token;
}

}  // namespace

v1::Row row(uint64_t sequence, uint32_t position, uint32_t tokens) {
  Step step;
  return client::add_row(step, sequence, position, tokens);
}

v1::Row rewinding(v1::Row row) {
  row.set_rewind(true);
  return row;
}

v1::Row with_pages(v1::Row row, const std::vector<uint32_t>& pages, uint32_t keep) {
  row.mutable_page_table()->set_keep(keep);
  row.mutable_page_table()->mutable_pages()->Assign(pages.begin(), pages.end());
  return row;
}

std::string outcome_of(const std::function<void()>& call) {
  using client::Reason;
  const std::map<Reason, std::pair<std::string, grpc::StatusCode>> contract = {
      {Reason::kMalformed, {"malformed", grpc::INVALID_ARGUMENT}},
      {Reason::kOverLimit, {"over-limit", grpc::INVALID_ARGUMENT}},
      {Reason::kStaleHandle, {"stale-handle", grpc::ABORTED}},
      {Reason::kNoSequence, {"no-sequence", grpc::NOT_FOUND}},
      {Reason::kSequenceExists, {"sequence-exists", grpc::ALREADY_EXISTS}},
      {Reason::kBadPosition, {"bad-position", grpc::FAILED_PRECONDITION}},
      {Reason::kNoPages, {"no-pages", grpc::RESOURCE_EXHAUSTED}},
      {Reason::kNoSlots, {"no-slots", grpc::RESOURCE_EXHAUSTED}},
      {Reason::kDraining, {"draining", grpc::UNAVAILABLE}},
      {Reason::kUnauthenticated, {"unauthenticated", grpc::UNAUTHENTICATED}}};
  try {
    call();
    return "accepted";
  } catch (const client::OutcomeUnknown&) {
    return "outcome unknown";
  } catch (const client::Refused& refused) {
    const auto& [name, code] = contract.at(refused.reason());
    require(refused.code() == code, name + " with status code " + std::to_string(refused.code()));
    require(refused.what() != name + ": ", name + " with no message");
    return name;
  }
}

std::string raw_call(const client::Client& client, const std::string& method, const std::string& request) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(30));
  grpc::Slice slice(request);
  grpc::ByteBuffer reply;
  const grpc::internal::RpcMethod rpc(method.c_str(), grpc::internal::RpcMethod::NORMAL_RPC);
  client::throw_on_error(
      grpc::internal::BlockingUnaryCall(client.channel().get(), rpc, &context, grpc::ByteBuffer(&slice, 1), &reply),
      context);
  require(reply.DumpToSingleSlice(&slice).ok(), "no message");
  return {slice.begin(), slice.end()};
}

Scheduler::Scheduler(const std::string& address, uint32_t q_heads, const client::Credentials& credentials)
    : name("test-" + std::to_string(getpid()) + "-" + std::to_string(++schedulers_made)),
      client(address, std::chrono::seconds(60), credentials, /*reconnect_timeout=*/{}),
      session(client.open(name)),
      q_heads_(q_heads),
      cache_dtype_(client.describe().cache().dtype()),
      random_(q_heads) {}

Scheduler::~Scheduler() {
  try {
    session.close();
  } catch (const client::CallError&) {  // NOLINT(bugprone-empty-catch): the test closed it, or stopped the daemon
  }
}

Step Scheduler::make_step(const std::vector<v1::Row>& rows, uint32_t layer, v1::DType dtype) {
  Step step;
  step.set_handle(session.handle());
  step.set_layer(layer);
  step.set_output_dtype(v1::DTYPE_F32);
  step.set_return_lse(true);
  step.mutable_rows()->Assign(rows.begin(), rows.end());
  uint32_t tokens = 0;
  for (const v1::Row& each : rows) tokens += each.tokens();
  const auto tensor = [&](uint32_t heads, float deviation) {
    return client::encode(random_.normal(size_t{tokens} * heads * kHeadDim, deviation), {tokens, heads, kHeadDim},
                          dtype);
  };
  *step.mutable_q() = tensor(q_heads_, 3);
  *step.mutable_k() = tensor(kKvHeads, 0.5);
  *step.mutable_v() = tensor(kKvHeads, 0.5);
  if (cache_dtype_ == v1::DTYPE_FP8_E4M3) {
    step.mutable_cache_scales()->set_k(0.25);
    step.mutable_cache_scales()->set_v(0.5);
  }
  return step;
}

Step Scheduler::make_bulky_step() {
  Step step = make_step({rewinding(row(1, 0, 256))});
  step.clear_q();
  step.set_return_lse(false);
  return step;
}

void Scheduler::check(const Step& step, const Reply& reply) {
  uint32_t first_token = 0;
  for (const v1::Row& each : step.rows()) {
    if (each.tokens() == 0) continue;
    if (step.has_k()) check_append(step, reply, each, first_token);
    if (step.has_q()) check_attention(step, reply, each, first_token);
    first_token += each.tokens();
  }
}

void Scheduler::check_append(const Step& step, const Reply& reply, const v1::Row& row, uint32_t first_token) {
  Held& held = held_[{row.sequence(), step.layer()}];
  held.k.resize(row.position() * kTokenSize);
  held.v.resize(row.position() * kTokenSize);
  for (uint32_t i = 0; i < row.tokens(); ++i) {
    const uint32_t token = first_token + i;
    const auto k = as_stored(rotated(token_of(step.k(), token), step, row, i), cache_dtype_, step.cache_scales().k());
    const auto v = as_stored(token_of(step.v(), token), cache_dtype_, step.cache_scales().v());
    const std::vector<float> k_rd = token_of(reply.k_rd(), token);
    // The last bit of a rotated key may round either way.
    require(step.options().has_rope() ? reference::relative_error(k_rd, k) <= reference::kTolerance : k_rd == k,
            "k_rd");
    require(token_of(reply.v_rd(), token) == v, "v_rd");
    held.k.insert(held.k.end(), k_rd.begin(), k_rd.end());
    held.v.insert(held.v.end(), v.begin(), v.end());
  }
}

void Scheduler::check_attention(const Step& step, const Reply& reply, const v1::Row& row, uint32_t first_token) {
  const Held& held = held_[{row.sequence(), step.layer()}];
  const v1::AttentionOptions& given = step.options();
  const std::vector<float> sinks(given.sinks().begin(), given.sinks().end());
  reference::Options options{.window = given.window(), .softcap = given.softcap(), .sinks = sinks};
  if (given.has_scale()) options.scale = given.scale();
  require(reply.lse().shape_size() == 2, "the rank of lse");
  for (uint32_t i = 0; i < row.tokens(); ++i) {
    const uint32_t token = first_token + i;
    const auto want = reference::attend(rotated(token_of(step.q(), token), step, row, i),
                                        {kKvHeads, kHeadDim, held.k, held.v}, row.position() + i, options);
    require(reference::relative_error(token_of(reply.out(), token), want.out) <= reference::kTolerance, "out");
    const auto near = [](double got, double wanted) { return std::abs(got - wanted) <= 2e-2; };
    require(std::ranges::equal(token_of(reply.lse(), token), want.lse, near), "lse");
  }
}

Reply Scheduler::send(Step step) const {
  step.set_handle(session.handle());
  return ask<Reply>(client, step);
}

Reply Scheduler::run(const Step& step) {
  Reply reply = send(step);
  check(step, reply);
  return reply;
}

void Scheduler::fork(uint64_t source, const std::vector<uint64_t>& targets, std::optional<uint32_t> length) {
  session.fork(source, targets, length);
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    for (const uint64_t target : targets) held_[{target, layer}] = held_[{source, layer}];
  }
}

uint32_t Scheduler::length_of(uint64_t sequence) const {
  for (const v1::Sequence& each : session.list()) {
    if (each.id() == sequence) return each.lengths().at(0);
  }
  return 0;
}

}  // namespace attnd::testing
