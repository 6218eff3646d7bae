// A refusal has the contract's code and trailer, and changes nothing.
#include <cmath>

#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;
using google::protobuf::Message;

const std::string kServicePath = "/attnd.v1.AttentionService/";

std::string try_step(Scheduler& s, const Step& step) {
  return outcome_of([&] { s.run(step); });
}

void add_unknown_field(Message* message) { message->GetReflection()->MutableUnknownFields(message)->AddVarint(99, 1); }

TEST_CASE("A malformed step is refused with a message that names the field") {
  const std::vector<std::pair<std::string, std::function<void(Step&)>>> cases = {
      {"AppendAttendRequest.99", [](Step& s) { add_unknown_field(&s); }},
      {"rows[0].99", [](Step& s) { add_unknown_field(s.mutable_rows(0)); }},
      {"rows[0].page_table.99", [](Step& s) { add_unknown_field(s.mutable_rows(0)->mutable_page_table()); }},
      {"v.99", [](Step& s) { add_unknown_field(s.mutable_v()); }},
      {"options.rope.99", [](Step& s) { add_unknown_field(s.mutable_options()->mutable_rope()); }},
      {"cache_scales.99", [](Step& s) { add_unknown_field(s.mutable_cache_scales()); }},
      {"output_dtype is 257", [](Step& s) { s.set_output_dtype(static_cast<v1::DType>(257)); }},
      {"q.dtype is -1", [](Step& s) { s.mutable_q()->set_dtype(static_cast<v1::DType>(-1)); }},
      {"q.shape has 4", [](Step& s) { s.mutable_q()->add_shape(1); }},
      {"k.shape has 0", [](Step& s) { s.mutable_k()->Clear(); }},
      {"k.data", [](Step& s) { s.mutable_k()->mutable_data()->pop_back(); }},
      {"k.data", [](Step& s) { s.mutable_k()->clear_data(); }},
      {"q.shape", [](Step& s) { std::ranges::fill(*s.mutable_q()->mutable_shape(), UINT32_MAX); }},
      {"output_dtype", [](Step& s) { s.set_output_dtype(v1::DTYPE_FP8_E4M3); }},
      {"layer", [](Step& s) { s.set_layer(kLayers); }},
      {"k and v", [](Step& s) { s.clear_v(); }},
      {"page_table", [](Step& s) { *s.mutable_rows(0) = with_pages(row(2, 0), {kSchedulerPages}); }},
      {"padding", [](Step& s) { client::add_row(s, 2, 0, 0).set_rope_position(0); }},
      {"scale", [](Step& s) { s.mutable_options()->set_scale(NAN); }},
      {"softcap", [](Step& s) { s.mutable_options()->set_softcap(-1); }},
      {"sinks", [](Step& s) { s.mutable_options()->add_sinks(0); }},
      {"cache_scales", [](Step& s) { s.mutable_cache_scales(); }}};
  Scheduler s;
  s.run({row(1, 0, 5)});
  for (const auto& [field, spoil] : cases) {
    Step step = s.make_step({row(1, 5)});
    spoil(step);
    CHECK_THROWS_WITH(s.send(step), ContainsSubstring("malformed: ") && ContainsSubstring(field));
  }
  CHECK(s.session.list().size() == 1);
  CHECK_NOTHROW(s.run({row(1, 5)}));
}

TEST_CASE("Every method refuses bytes that do not parse, and fields that it does not know") {
  const Scheduler s;
  const auto& service = *Step::descriptor()->file()->service(0);
  for (int i = 0; i < service.method_count(); ++i) {
    for (const std::string bytes : {"\xff\xff\xff", "\x98\x06\x01", "\x0d\x01\x02\x03\x04"}) {
      INFO(service.method(i)->name());
      CHECK(outcome_of([&] { raw_call(s.client, kServicePath + std::string(service.method(i)->name()), bytes); }) ==
            "malformed");
    }
  }
  CHECK(outcome_of([&] { raw_call(s.client, kServicePath + "Open", "\x0a\x01\xff"); }) == "malformed");  // not UTF-8
  CHECK(outcome_of([&] { s.client.open(""); }) == "malformed");
}

TEST_CASE("A step that the sequences do not allow is refused whole") {
  Scheduler s;
  s.run({row(1, 0, 5)});
  CHECK(try_step(s, s.make_step({row(2, 0), row(1, 6)})) == "bad-position");
  CHECK(try_step(s, s.make_step({row(2, 0), row(1, 4)})) == "bad-position");
  CHECK(try_step(s, s.make_step({row(2, 0), row(3, 1)})) == "no-sequence");
  CHECK(outcome_of([&] { s.session.fork(9, {2}); }) == "no-sequence");
  CHECK(outcome_of([&] { s.session.fork(1, {2, 1}); }) == "sequence-exists");
  CHECK(outcome_of([&] { s.session.fork(1, {2}, 6); }) == "bad-position");
  CHECK(s.session.list().size() == 1);
  CHECK(s.length_of(1) == 5);
}

TEST_CASE("A daemon that is full says what it is out of") {
  const Daemon daemon({"--pages", "10", "--max-sequences", "2", "--max-names", "1"});
  Scheduler s(daemon);
  s.run({row(1, 0, kPageSize), row(2, 0, kPageSize)});
  CHECK(try_step(s, s.make_step({row(1, kPageSize)})) == "no-pages");
  CHECK(outcome_of([&] { s.session.fork(1, {3}); }) == "no-slots");
  CHECK(outcome_of([&] { s.client.open("second"); }) == "no-slots");
  s.session.release({2});
  CHECK(try_step(s, s.make_step({row(1, kPageSize)})) == "accepted");
}

TEST_CASE("Far too many rows are refused before they are parsed") {
  const Scheduler s;
  std::string bytes;
  for (int i = 0; i < 70'000; ++i) bytes.append("\x1a\x00", 2);
  CHECK(outcome_of([&] { raw_call(s.client, kServicePath + "AppendAttend", bytes + "\xff"); }) == "over-limit");
  const std::string as_step = "\x12\xe0\xc5\x08" + bytes;
  CHECK(outcome_of([&] { raw_call(s.client, kServicePath + "Reserve", as_step + "\xff"); }) == "over-limit");
  CHECK(outcome_of([&] { raw_call(s.client, kServicePath + "AppendAttend", bytes.substr(0, 2000) + "\xff"); }) ==
        "malformed");
}

// A session would send several requests.
void release_at_once(const Scheduler& s, int count, uint64_t sequence) {
  v1::ReleaseRequest request;
  request.set_handle(s.session.handle());
  request.mutable_sequences()->Resize(count, sequence);
  ask<v1::ReleaseResponse>(s.client, request);
}

TEST_CASE("Lists that would be far larger once parsed are refused before they are") {
  constexpr int kSpare = 1 << 20;
  const Daemon daemon({"--max-message-bytes=4MiB", "--max-sequences=10", "--max-table-entries=100"});
  Scheduler s(daemon);
  CHECK(outcome_of([&] { s.session.release(std::vector<uint64_t>(kSpare + 10)); }) == "accepted");
  CHECK(outcome_of([&] { release_at_once(s, kSpare + 11, 0); }) == "over-limit");
  CHECK_THROWS_WITH(s.session.fork(1, std::vector<uint64_t>(kSpare + 11)), ContainsSubstring("the number of ids"));

  Step step = s.make_step({row(1, 0)});
  while (step.q().shape_size() < kSpare) step.mutable_q()->add_shape(1);
  CHECK(try_step(s, step) == "malformed");
  for (int i = 0; i < 200; ++i) step.mutable_q()->add_shape(1);
  CHECK(try_step(s, step) == "over-limit");

  for (const std::string& field : {std::string("\x10\x01"), std::string("\x3a\x00", 2)}) {  // layer, and options
    std::string repeated;
    for (int i = 0; i < kSpare + 101; ++i) repeated += field;
    CHECK(outcome_of([&] { raw_call(s.client, kServicePath + "AppendAttend", repeated); }) == "over-limit");
  }
}

TEST_CASE("Rows are limited") {
  Scheduler s;
  std::vector<v1::Row> rows;
  for (uint32_t i = 0; i <= kMostRows; ++i) rows.push_back(row(i, 0));
  CHECK(try_step(s, s.make_step(rows)) == "over-limit");
  rows.pop_back();
  CHECK(try_step(s, s.make_step(rows)) == "accepted");
}

TEST_CASE("A reservation is refused as its step would be, though it has no data") {
  Scheduler s;
  const auto reserve = [&](const v1::Row& row) {
    Step step = s.make_step({row});
    for (v1::Tensor* tensor : {step.mutable_q(), step.mutable_k(), step.mutable_v()}) tensor->clear_data();
    return outcome_of([&] { s.session.reserve(&step); });
  };
  CHECK(reserve(row(1, 0, kMessageBytes / 1024)) == "over-limit");
  CHECK(reserve(row(1, 1)) == "no-sequence");
  CHECK(reserve(row(1, 0, kPageSize + 1)) == "accepted");
  CHECK(s.free_pages() == kFreePages - 2);
  s.session.reserve(nullptr);
  CHECK(s.free_pages() == kFreePages);
}

TEST_CASE("message_bytes limits a whole request and a whole reply") {
  constexpr uint32_t kFilling = kMessageBytes / (2 * kKvHeads * kHeadDim * sizeof(float));  // tokens of f32 k and v
  Scheduler s;
  const auto append = [&](uint32_t tokens, v1::DType dtype, bool read_back) {
    Step step = s.make_step({rewinding(row(1, 0, tokens))}, 0, dtype);
    step.clear_q();
    step.set_return_lse(false);
    step.set_skip_read_back(!read_back);
    return step;
  };
  const auto sent = [&](Step step) { return outcome_of([&] { s.send(step); }); };
  CHECK(sent(append(kFilling * 6, v1::DTYPE_F32, false)) == "over-limit");
  CHECK(sent(append(kFilling, v1::DTYPE_F32, false)) == "over-limit");
  CHECK(sent(append(kFilling, v1::DTYPE_BF16, true)) == "over-limit");
  Step also_malformed = append(kFilling, v1::DTYPE_F32, false);
  also_malformed.set_layer(kLayers);
  CHECK(sent(also_malformed) == "malformed");
  CHECK(s.session.list().empty());
  CHECK(sent(append(kFilling - 1, v1::DTYPE_F32, true)) == "accepted");
  CHECK(sent(append(kFilling, v1::DTYPE_BF16, false)) == "accepted");

  v1::ReadCacheRequest read;
  read.set_sequence(1);
  read.set_tokens(kFilling);
  CHECK(outcome_of([&] { s.session.read(read); }) == "over-limit");
  read.set_tokens(kFilling - 1);
  CHECK(s.session.read(read).ByteSizeLong() <= kMessageBytes);
  CHECK(outcome_of([&] { release_at_once(s, kMessageBytes, 1); }) == "over-limit");
  CHECK(s.length_of(1) == kFilling);
}

TEST_CASE("Opening a name again fences its earlier handle, and keeps its sequences") {
  Scheduler s;
  s.run({row(1, 0, 5)});
  CHECK_FALSE(s.session.resumed());
  const client::Session reopened = s.client.open(s.name);
  CHECK(reopened.resumed());
  CHECK(try_step(s, s.make_step({row(1, 5)})) == "stale-handle");
  s.session = reopened;
  CHECK(try_step(s, s.make_step({row(1, 5)})) == "accepted");
  s.session.close();
  CHECK(outcome_of([&] { s.session.list(); }) == "stale-handle");
}

TEST_CASE("A lease returns a silent scheduler's pages") {
  Scheduler s;
  s.run({row(1, 0, 20)});
  s.open_unrenewed(1s);
  CHECK(eventually([&] { return s.free_pages() == kFreePages; }));
  CHECK(outcome_of([&] { s.session.list(); }) == "stale-handle");
}

}  // namespace
}  // namespace attnd::testing
