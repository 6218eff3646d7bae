#include "attnd/tests/engine/harness/scheduler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <mutex>

#include "attnd/kernels/abi/ring.h"
#include "attnd/tests/engine/harness/checks.h"
#include "attnd/tests/engine/harness/request.h"

namespace attnd::testing {
namespace {

constexpr uint32_t kFillValues = 1 << 18;  // of k, a step: few enough to stay in the CPU's cache
constexpr SequenceId kSpareSequence = 999'999;

// A step that the engine has accepted. It is waited for before its memory goes.
struct Flight {
  std::unique_ptr<Request> request;
  Pending pending;
};

}  // namespace

Scheduler::Scheduler(const Setup& setup) : Scheduler(std::make_shared<Shared>(setup), "test", {}) {}

Scheduler::Scheduler(Scheduler& neighbour, const std::string& name, std::chrono::milliseconds lease)
    : Scheduler(neighbour.shared_, name, lease) {}

Scheduler::Scheduler(std::shared_ptr<Shared> shared, std::string name, std::chrono::milliseconds lease)
    : shared_(std::move(shared)),
      name_(std::move(name)),
      handle_(engine().open(name_, lease).value().handle),
      random_(++shared_->names),
      model_(engine().describe().cache, shared_->pages) {
  if (model_.cache().dtype == DType::kFP8) scales_ = {.k = 1.0F / 64, .v = 1.0F / 16};
}

void Scheduler::require(const std::string& what, const std::function<std::string()>& find_faults) const {
  std::string faults;
  try {
    faults = find_faults();
  } catch (const std::exception& error) {
    faults = error.what();
  }
  static std::mutex catch_mutex;  // Catch2's assertions are not thread-safe
  const std::lock_guard lock(catch_mutex);
  if (!faults.empty()) FAIL("engine: " << to_text(shared_->setup) << '\n' << name_ << ": " << what << '\n' << faults);
  SUCCEED();
}

Tokens Scheduler::draw(uint32_t tokens, uint32_t group) {
  const size_t size = tokens * model_.token_width();
  const size_t dim = model_.cache().head_dim;
  Tokens drawn{random_.normal(size * group, 3), random_.normal(size, 0.5), random_.normal(size, 0.5)};
  const float pull = 3.5F * std::min(1.0F, std::sqrt(128.0F / static_cast<float>(dim)));
  for (size_t head = 0; head < drawn.q.size() / dim; ++head) {
    const float* key = &drawn.k[head / group * dim];
    for (size_t i = 0; i < dim; ++i) drawn.q[head * dim + i] += pull * key[i];
  }
  return drawn;
}

Values Scheduler::uniform(const Values& numbers, uint32_t group) const {
  Values values;
  for (const float number : numbers) values.insert(values.end(), model_.token_width() * group, number);
  return values;
}

std::string Scheduler::try_submit(Rows rows, Call call, const Edit& edit) {
  const CacheConfig& cache = model_.cache();
  if (call.input == DType::kUnspecified) call.input = cache.dtype == DType::kF16 ? DType::kF16 : DType::kBF16;
  if (call.data.q.empty() && call.data.k.empty()) call.data = draw(tokens_in(rows), call.attends() ? call.group : 0);
  auto request = std::make_unique<Request>(engine(), cache, scales_, std::move(rows), std::move(call));
  if (edit) edit(request->step());

  Result<Pending> result = engine().submit(handle_, request->step());
  if (!result.ok()) {
    last_refusal_ = result.refusal().message;
    return outcome(result);
  }
  request->overwrite_host_inputs();
  auto flight = std::make_shared<Flight>(Flight{std::move(request), std::move(result).value()});
  unchecked_.emplace_back([this, flight, scales = scales_.value_or(CacheScales{}), number = steps_++] {
    const Request& sent = *flight->request;
    require("step " + std::to_string(number) + ", " + to_text(sent.rows(), sent.call()), [&] {
      last_reply_ = sent.unpack(flight->pending.wait());
      return check_step(model_, sent.rows(), sent.call(), scales, last_reply_);
    });
  });
  return "accepted";
}

void Scheduler::submit(Rows rows, Call call) {
  const std::string result = try_submit(std::move(rows), std::move(call));
  if (result != "accepted") require("step " + std::to_string(steps_), [&] { return result + ": " + last_refusal_; });
}

void Scheduler::read(SequenceId sequence, uint32_t layer, uint32_t position, uint32_t tokens, DType dtype) {
  const CacheRead read{sequence, layer, position, tokens, scales_, dtype};
  auto pending = std::make_shared<Pending>(engine().read_cache(handle_, read).value());
  unchecked_.emplace_back([this, read, pending] {
    require("read of layer " + std::to_string(read.layer) + " " +
                to_text(TestRow{read.sequence, read.position, read.tokens}),
            [&] { return check_read(model_, read, pending->wait()); });
  });
}

void Scheduler::fork(SequenceId source, const std::vector<SequenceId>& targets, std::optional<uint32_t> length) {
  engine().fork(handle_, source, targets, length).value();
  unchecked_.emplace_back([=, this] {
    for (const SequenceId target : targets) model_.fork(source, target, length);
  });
}

uint32_t Scheduler::release(const std::vector<SequenceId>& sequences) {
  unchecked_.emplace_back([=, this] {
    for (const SequenceId sequence : sequences) model_.release(sequence);
  });
  return engine().release(handle_, sequences).value();
}

void Scheduler::fill_ring() {
  for (uint32_t i = 0; i < abi::kCommandSlots; ++i) submit({rewound(kSpareSequence, 0)}, {.mode = Mode::kAppendOnly});
}

Reply Scheduler::finish() {
  for (; !unchecked_.empty(); unchecked_.pop_front()) unchecked_.front()();
  return std::move(last_reply_);
}

Reply Scheduler::step(Rows rows, Call call) {
  submit(std::move(rows), std::move(call));
  return finish();
}

void Scheduler::fill(SequenceId sequence, uint32_t tokens, uint32_t layer, const std::optional<Pages>& table) {
  const uint32_t chunk = std::min<uint32_t>(kFillValues / model_.token_width(), shared_->setup.limits.tokens);
  for (uint32_t position = 0; position < tokens; position += chunk) {
    TestRow row{sequence, position, std::min(chunk, tokens - position)};
    if (position == 0) row.pages = table;
    step({row}, {.mode = Mode::kAppendOnly, .layer = layer});
  }
}

Rows Scheduler::fill_each(const std::vector<uint32_t>& lengths, uint32_t tokens) {
  Rows rows;
  for (const uint32_t length : lengths) {
    fill(rows.size(), length);
    rows.push_back(rewound(rows.size(), length, tokens));
  }
  return rows;
}

Values Scheduler::mean(Rows rows, const Values& numbers, Options options) {
  const Values zeros = uniform(Values(numbers.size()));
  const Call call{.group = 1, .data = {zeros, zeros, uniform(numbers)}, .options = std::move(options)};
  const Values out = step(std::move(rows), call).out;
  Values means;
  for (size_t i = 0; i < out.size(); i += model_.token_width()) means.push_back(out[i]);
  return means;
}

std::string Scheduler::refusal(Rows rows, Call call, const Edit& edit) {
  const auto state = [this] {
    std::vector<uint64_t> numbers = {free_pages(), engine().statistics().steps};
    for (const SequenceInfo& info : engine().list_sequences(handle_).value()) {
      numbers.insert(numbers.end(), {info.id, info.pages});
      numbers.insert(numbers.end(), info.lengths.begin(), info.lengths.end());
    }
    return numbers;
  };
  finish();
  const auto before = state();
  std::string result = try_submit(std::move(rows), std::move(call), edit);
  if (result == "accepted") return result;
  require("refusal, " + result + ": " + last_refusal_, [&] {
    return last_refusal_.empty() ? "it has no message" : state() != before ? "it changed something" : "";
  });
  return result;
}

void Scheduler::check_cache() {
  finish();
  for (const auto& [sequence, extents] : model_.extents()) {
    for (uint32_t layer = 0; layer < extents.size(); ++layer) {
      if (extents[layer] != 0) read(sequence, layer, 0, extents[layer]);
    }
    finish();
  }
}

Opened Scheduler::reopen() {
  const Opened opened = engine().open(name_).value();
  handle_ = opened.handle;
  return opened;
}

Lengths Scheduler::lengths() {
  Lengths lengths;
  for (const SequenceInfo& info : engine().list_sequences(handle_).value()) lengths[info.id] = info.lengths;
  return lengths;
}

void check_close(const Values& got, const Values& want) {
  REQUIRE(got.size() == want.size());
  for (size_t i = 0; i < got.size(); ++i) {
    CAPTURE(i);
    CHECK(got[i] == Approx(want[i]).epsilon(reference::kTolerance));
  }
}

void check_same_bits(const Values& got, const Values& want) {
  REQUIRE(got.size() == want.size());
  const auto bits = [](float value) { return std::bit_cast<uint32_t>(value); };
  const auto [ours, theirs] = std::ranges::mismatch(got, want, {}, bits, bits);
  if (ours != got.end()) {
    FAIL("element " << ours - got.begin() << " of " << got.size() << " is " << *ours << ", off by " << *ours - *theirs);
  }
  SUCCEED();
}

}  // namespace attnd::testing
