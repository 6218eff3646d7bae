// Every field of every call reaches the engine, and every result comes back.
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <thread>

#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

std::string text_of(const google::protobuf::Message& message) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  std::string text;
  REQUIRE(printer.PrintToString(message, &text));
  return text.substr(0, text.size() - 1);
}

std::vector<uint32_t> listed(const google::protobuf::RepeatedField<uint32_t>& values) {
  return {values.begin(), values.end()};
}

std::string text_of(v1::Sequence sequence) {
  sequence.clear_lineage();  // which is random
  sequence.clear_idle_milliseconds();
  return text_of(static_cast<const google::protobuf::Message&>(sequence));
}

TEST_CASE("Describe reports the flags") {
  const v1::DescribeResponse d = client::Client(shared_daemon().address()).describe();
  CHECK(d.backend() == backend_name());
  CHECK_FALSE(d.version().empty());
  CHECK_FALSE(d.device().empty());
  CHECK_FALSE(d.batch_invariant());
  CHECK(text_of(d.cache()) ==
        "layers: 2 kv_heads: 2 head_dim: 64 dtype: DTYPE_BF16 page_size: 16 pages: 128 scheduler_pages: 8 free_pages: "
        "120");
  CHECK(text_of(d.limits()) ==
        "rows: 32 tokens: 65536 q_heads: 256 context: 1048576 sequences: 16384 message_bytes: 1048576 "
        "table_entries: 33554432");
}

TEST_CASE("Rows extend, decode and attend, between padding, in independent layers") {
  Scheduler s;
  s.run({row(1, 0, 17), row(0, 0, 0), row(UINT64_MAX, 0, 3)});
  s.run({row(1, 0, 2)}, 1);
  const Reply reply = s.run({row(UINT64_MAX, 3), row(1, 17)});
  CHECK(listed(reply.out().shape()) == std::vector<uint32_t>{2, 4, kHeadDim});
  CHECK(listed(reply.k_rd().shape()) == std::vector<uint32_t>{2, kKvHeads, kHeadDim});
  CHECK(listed(reply.lse().shape()) == std::vector<uint32_t>{2, 4});
  CHECK(reply.free_pages() == kFreePages - 3);

  Step attend_only = s.make_step({row(1, 9, 2)});
  attend_only.clear_k();
  attend_only.clear_v();
  CHECK_FALSE(s.run(attend_only).has_k_rd());
  Step append_only = s.make_step({row(1, 18)});
  append_only.clear_q();
  append_only.set_return_lse(false);
  CHECK_FALSE(s.run(append_only).has_out());
  CHECK(listed(s.run({row(0, 0, 0)}).out().shape()) == std::vector<uint32_t>{0, 4, kHeadDim});

  const std::vector<v1::Sequence> sequences = s.session.list();
  REQUIRE(sequences.size() == 2);
  CHECK(text_of(sequences[0]) == "id: 1 lengths: 19 lengths: 2 pages: 2");
  CHECK(sequences[1].id() == UINT64_MAX);
  CHECK(s.session.release({1, 404}) == kFreePages - 1);
  s.session.close();
  CHECK(s.free_pages() == kFreePages);
}

TEST_CASE("Results have the inputs' dtype or the one asked for, and only the wanted ones come") {
  const v1::DType dtype = GENERATE(v1::DTYPE_F32, v1::DTYPE_F16, v1::DTYPE_BF16);
  Scheduler s;
  CHECK(s.run(s.make_step({row(1, 0, 5)}, 0, dtype)).out().dtype() == v1::DTYPE_F32);

  Step step = s.make_step({row(1, 5)}, 0, dtype);
  step.clear_output_dtype();
  step.set_skip_read_back(true);
  step.set_return_lse(false);
  const Reply reply = s.send(step);
  CHECK(reply.out().dtype() == dtype);
  CHECK(reply.out().data().size() == step.q().data().size());
  CHECK_FALSE((reply.has_k_rd() || reply.has_v_rd() || reply.has_lse()));
}

TEST_CASE("Every attention option takes effect") {
  Scheduler s;
  s.run({row(1, 0, 40)});
  Step step = s.make_step({row(1, 40, 3), row(2, 0)});
  step.mutable_rows(0)->set_rope_position(977);
  v1::AttentionOptions& options = *step.mutable_options();
  options.set_scale(0.2);
  options.set_window(9);
  options.set_softcap(4);
  for (const float sink : {3.F, 1.F, -1.F, 2.F}) options.add_sinks(sink);
  for (int pair = 0; pair < 16; ++pair) options.mutable_rope()->add_inv_freq(std::pow(0.6F, pair));
  options.mutable_rope()->set_interleaved(GENERATE(false, true));
  options.mutable_rope()->set_magnitude(1.25);
  CHECK_NOTHROW(s.run(step));
}

TEST_CASE("Rewind repeats a step, and returns pages") {
  Scheduler s;
  s.run({row(1, 0, 100)});
  CHECK(s.run({rewinding(row(1, 20))}).free_pages() == kFreePages - 2);
  CHECK(s.length_of(1) == 21);
}

TEST_CASE("A scheduler's page table changes by deltas") {
  Scheduler s;
  s.run({with_pages(row(1, 0, 32), {7, 3})});
  s.run({with_pages(row(1, 32), {0}, 2)});
  s.run({row(1, 33)});
  CHECK(text_of(s.session.list().at(0)) == "id: 1 pages: 3");
  CHECK(s.free_pages() == kFreePages);
}

TEST_CASE("Forks share pages until they write, and outlive their source") {
  Scheduler s;
  for (uint32_t layer = 0; layer < kLayers; ++layer) s.run({row(1, 0, 37)}, layer);
  s.fork(1, {2, 3});
  s.fork(1, {4}, 0);
  s.fork(1, {5}, 20);
  CHECK(s.session.release({1}) == kFreePages - 3);
  CHECK(s.run({row(2, 37), row(3, 37), row(4, 0), row(5, 20)}).free_pages() == kFreePages - 6);
}

TEST_CASE("ReadCache gives what was appended, dequantised on an fp8 cache") {
  const Daemon daemon({"--kv-dtype", GENERATE("f16", "fp8")});
  Scheduler s(daemon);
  const Step step = s.make_step({row(1, 0, 50)}, 1, v1::DTYPE_F16);
  const Reply appended = s.run(step);

  v1::ReadCacheRequest request;
  request.set_sequence(1);
  request.set_layer(1);
  request.set_position(7);
  request.set_tokens(40);
  if (step.has_cache_scales()) *request.mutable_cache_scales() = step.cache_scales();
  CHECK(s.session.read(request).k().dtype() == v1::DTYPE_F32);
  request.set_output_dtype(v1::DTYPE_F16);
  const v1::ReadCacheResponse read = s.session.read(request);
  CHECK(read.k().dtype() == v1::DTYPE_F16);
  CHECK(client::decode(read.k()) == client::decode(client::slice(appended.k_rd(), 7, 40)));
  CHECK(client::decode(read.v()) == client::decode(client::slice(appended.v_rd(), 7, 40)));
}

TEST_CASE("With --batch-invariant a row has the same bits alone and among others") {
  const Daemon daemon({"--batch-invariant"});
  Scheduler s(daemon);
  CHECK(s.client.describe().batch_invariant());
  for (const uint32_t position : {0, 300}) s.run({row(1, position, 300)});
  Step together = s.make_step({row(1, 600), row(2, 0, 5)});
  Step alone = s.make_step({rewinding(row(1, 600))});
  *alone.mutable_q() = client::slice(together.q(), 0, 1);
  *alone.mutable_k() = client::slice(together.k(), 0, 1);
  *alone.mutable_v() = client::slice(together.v(), 0, 1);
  const std::vector<float> among_others = client::decode(client::slice(s.run(together).out(), 0, 1));
  CHECK(client::decode(s.run(alone).out()) == among_others);
}

TEST_CASE("Concurrent schedulers with the same sequence ids each get their own answers") {
  const Daemon& daemon = shared_daemon();
  std::vector<std::future<void>> schedulers;
  for (uint32_t n = 1; n <= 12; ++n) {
    schedulers.push_back(std::async(std::launch::async, [&daemon, n] {
      Scheduler s(daemon, n * kKvHeads);
      for (uint32_t position = 0; position < 40; ++position) s.run({row(0, position)}, n % kLayers);
    }));
  }
  for (std::future<void>& scheduler : schedulers) CHECK_NOTHROW(scheduler.get());
  CHECK(Scheduler().free_pages() == kFreePages);
}

TEST_CASE("Steps that arrive around the moment of parking are answered, while the ring's counters pass 2^32") {
  const Daemon daemon({"--park-after", GENERATE("0", "500us", "never"), "--test-first-command", "4294967200"});
  Scheduler s(daemon);
  reference::Random random(1);
  for (uint32_t position = 0; position < 200; ++position) {
    std::this_thread::sleep_for(std::chrono::microseconds(random.between(0, 800)));
    s.run({row(1, position)});
  }
  CHECK(s.length_of(1) == 200);
}

}  // namespace
}  // namespace attnd::testing
