// What a test case drives the engine with.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "attnd/runtime/engine.h"
#include "attnd/tests/engine/harness/call.h"
#include "attnd/tests/engine/harness/model.h"
#include "attnd/tests/engine/harness/setup.h"
#include "attnd/tests/reference/random.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {

using Lengths = std::map<SequenceId, std::vector<uint32_t>>;
using Edit = std::function<void(Step&)>;

// "accepted", or the reason as the contract spells it.
template <typename T>
std::string outcome(const Result<T>& result) {
  return result.ok() ? "accepted" : name_of(result.refusal().reason);
}

// One name on an engine. It keeps its own model of the cache, and fails the test case at the first wrong result.
// Schedulers that share an engine may run on different threads.
class Scheduler {
 public:
  explicit Scheduler(const Setup& setup = {});  // starts an engine
  Scheduler(Scheduler& neighbour, const std::string& name, std::chrono::milliseconds lease = {});

  Engine& engine() { return shared_->engine; }
  Handle handle() const { return handle_; }
  reference::Random& random() { return random_; }
  CacheModel& model() { return model_; }
  // Of the steps and reads from now on. An FP8 cache starts with some that suit `draw`.
  void use_scales(CacheScales scales) { scales_ = scales; }

  // k and v of 0.5 x normal, and q of 3 x normal plus its head's k times 3.5: a peaked softmax, in which a token's own
  // key matters. The last factor is less for heads over 128, where that key would be all that mattered.
  Tokens draw(uint32_t tokens, uint32_t group = 4);
  // A token for each number, with that number in every element of `group` x kv_heads heads.
  Values uniform(const Values& numbers, uint32_t group = 1) const;

  // These hand work to the engine and leave the checking to `finish`.
  std::string try_submit(Rows rows, Call call = {}, const Edit& edit = {});  // returns the outcome
  void submit(Rows rows, Call call = {});
  void read(SequenceId sequence, uint32_t layer, uint32_t position, uint32_t tokens, DType dtype = DType::kUnspecified);
  void fork(SequenceId source, const std::vector<SequenceId>& targets, std::optional<uint32_t> length = std::nullopt);
  uint32_t release(const std::vector<SequenceId>& sequences);
  // Takes every slot of a held ring, so that the steps behind wait together, and may merge. Uses one page.
  void fill_ring();

  // Waits for all of that, checks it in order, and returns the last step's reply.
  Reply finish();

  Reply step(Rows rows, Call call = {});
  // Appends random tokens from position 0, in the scheduler's pages if given a table.
  void fill(SequenceId sequence, uint32_t tokens, uint32_t layer = 0, const std::optional<Pages>& table = std::nullopt);
  // Fills sequences 0, 1, ... to these lengths, and returns for each a row that writes `tokens` from there on, however
  // often it is sent.
  Rows fill_each(const std::vector<uint32_t>& lengths, uint32_t tokens = 1);
  // Appends a uniform value for each number, under equal scores, and returns one element of each token's output.
  Values mean(Rows rows, const Values& numbers, Options options = {});
  // Returns the outcome of a step that should be refused, having checked that a refusal changed nothing.
  std::string refusal(Rows rows, Call call = {}, const Edit& edit = {});
  // Reads back every token of every sequence.
  void check_cache();

  Opened reopen();
  Lengths lengths();
  uint32_t free_pages() { return engine().describe().free_pages; }

 private:
  struct Shared {
    explicit Shared(const Setup& chosen) : setup(chosen), engine(config_of(chosen)) {}

    Setup setup;
    Engine engine;
    SchedulerPages pages;
    uint64_t names = 0;
  };

  Scheduler(std::shared_ptr<Shared> shared, std::string name, std::chrono::milliseconds lease);
  void require(const std::string& what, const std::function<std::string()>& find_faults) const;

  std::shared_ptr<Shared> shared_;
  std::string name_;
  Handle handle_;
  reference::Random random_;
  CacheModel model_;
  std::optional<CacheScales> scales_;
  std::deque<std::function<void()>> unchecked_;
  uint64_t steps_ = 0;
  std::string last_refusal_;
  Reply last_reply_;
};

// While one lives, the backend takes no command. What was submitted meanwhile then runs with no gaps.
class Hold {
 public:
  explicit Hold(Engine& engine) : engine_(engine) { engine_.hold_for_test(true); }
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold() { engine_.hold_for_test(false); }

 private:
  Engine& engine_;
};

// Each number is within the tolerance of its counterpart.
void check_close(const Values& got, const Values& want);
// Says where two arrays first differ in their bits.
void check_same_bits(const Values& got, const Values& want);

}  // namespace attnd::testing
