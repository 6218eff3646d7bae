#include "attnd/bench/kernel/in_process.h"

#include <algorithm>

#include "attnd/runtime/queue/stream_copy.h"

namespace attnd::bench {
namespace {

void relocate(Tensor& tensor, const Buffer& buffer, size_t offset = 0) {
  tensor.data = buffer.bytes().subspan(offset, tensor.data.size());
  tensor.memory = buffer.memory();
}

class EngineRoute : public Route {
 public:
  EngineRoute(const Workload& workload, Engine& engine, Handle handle, Memory memory, uint32_t depth)
      : workload_(workload), engine_(engine), handle_(handle), memory_(memory), slots_(depth) {
    for (Slot& slot : slots_) slot.results = allocate();
    if (memory == Memory::kMapped) {
      inputs_.push_back(allocate());
      return;
    }
    for (const Qkv<Bytes>& values : workload.inputs()) {
      Qkv<Buffer>& buffers = inputs_.emplace_back(allocate());
      for (const Part part : {kQ, kK, kV}) buffers[part].write(values[part]);
    }
  }

  void prepare(Turn turn) override {
    if (memory_ != Memory::kMapped) return;
    for (const Part part : {kQ, kK, kV}) {
      stream_copy(workload_.inputs()[turn.input][part], inputs_.front()[part].bytes().data());
    }
  }

  void send(Turn turn) override {
    const Qkv<Buffer>& inputs = inputs_[memory_ == Memory::kMapped ? 0 : turn.input];
    Slot& slot = slots_[sent_++ % slots_.size()];
    Step step = workload_.step(turn);
    relocate(*step.q, inputs[kQ]);
    relocate(*step.k, inputs[kK]);
    relocate(*step.v, inputs[kV]);
    step.destinations = {memory_, slot.results[kQ].bytes(), slot.results[kK].bytes(), slot.results[kV].bytes()};
    slot.pending = engine_.submit(handle_, step).value();
  }

  void receive() override {
    std::optional<Pending>& pending = slots_[received_++ % slots_.size()].pending;
    pending->wait();
    pending.reset();
  }

  void read_results(Qkv<Bytes>& results) override {
    for (const Part part : {kQ, kK, kV}) {
      const Buffer& buffer = slots_[(received_ - 1) % slots_.size()].results[part];
      results[part].resize(buffer.bytes().size());
      buffer.read(results[part]);
    }
  }

  void hold(bool held) override { engine_.hold_for_test(held); }
  std::optional<abi::Timeline> timeline() override { return engine_.timeline_for_test(); }

 private:
  struct Slot {
    Qkv<Buffer> results;
    std::optional<Pending> pending;
  };

  Qkv<Buffer> allocate() {
    Qkv<Buffer> buffers;
    for (const Part part : {kQ, kK, kV}) buffers[part] = engine_.allocate(memory_, workload_.inputs()[0][part].size());
    return buffers;
  }

  const Workload& workload_;
  Engine& engine_;
  Handle handle_;
  Memory memory_;
  std::vector<Qkv<Buffer>> inputs_;  // before the slots, so that it outlives their steps
  std::vector<Slot> slots_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
};

EngineConfig config_for(const Workload& workload, BackendChoice backend, bool keeps_timeline) {
  EngineConfig config = {backend, workload.cache()};
  config.batch_invariant = workload.shape().batch_invariant;
  config.test_hooks.keeps_timeline = keeps_timeline;
  config.stall_timeout = std::chrono::seconds(3);
  // The ragged extend is larger than a default step.
  config.limits.tokens = std::max(config.limits.tokens, workload.shape().tokens());
  config.limits.message_bytes = 1U << 30;
  return config;
}

}  // namespace

InProcess::InProcess(const Workload& workload, BackendChoice backend, bool keeps_timeline)
    : workload_(workload),
      engine_(config_for(workload, backend, keeps_timeline)),
      handle_(engine_.open("bench").value().handle) {
  Buffer noise = engine_.allocate(Memory::kDevice, workload.noise().size());
  noise.write(workload.noise());
  workload.load_histories([&](Step step) {
    for (Tensor* tensor : {&*step.k, &*step.v}) relocate(*tensor, noise, tensor->data.data() - workload.noise().data());
    Pending pending = engine_.submit(handle_, step).value();
    pending.wait();
  });
}

std::unique_ptr<Route> InProcess::route(Memory memory, uint32_t depth) {
  return std::make_unique<EngineRoute>(workload_, engine_, handle_, memory, depth);
}

}  // namespace attnd::bench
