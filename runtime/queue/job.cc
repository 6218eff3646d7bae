#include "attnd/runtime/queue/job.h"

#include <algorithm>
#include <cmath>

#include "attnd/common/rounding.h"
#include "attnd/runtime/queue/stream_copy.h"
#include "attnd/runtime/validate.h"

namespace attnd {
namespace {

uint64_t staged_bytes(const std::optional<Tensor>& tensor) {
  return tensor && tensor->memory == Memory::kHost ? round_up(bytes_of(tensor), 128) : 0;
}

// Lays a job's host tensors out in its staging buffer, one after another.
class Stager {
 public:
  Stager(Job& job, uint64_t input_bytes, BufferPool& buffers) {
    const Outputs& o = job.outputs;
    job.staging = buffers.allocate(Memory::kMapped, input_bytes + staged_bytes(o.out) + staged_bytes(o.k_rd) +
                                                        staged_bytes(o.v_rd) + staged_bytes(o.lse));
    next_ = job.staging.bytes().data();
  }

  const void* input(const std::optional<Tensor>& tensor) {
    if (!tensor) return nullptr;
    if (tensor->memory != Memory::kHost) return tensor->data.data();
    stream_copy(tensor->data, next_);
    return std::exchange(next_, next_ + staged_bytes(tensor));
  }

  void* output(std::optional<Tensor>& tensor, std::span<std::byte> destination = {}) {
    if (!tensor) return nullptr;
    if (tensor->memory == Memory::kHost) {
      destination = {std::exchange(next_, next_ + staged_bytes(tensor)), bytes_of(tensor)};
    }
    tensor->data = destination;
    return destination.data();
  }

 private:
  std::byte* next_;
};

bool is_worth_staging(const Step& step) {
  const auto on_device = [](const std::optional<Tensor>& tensor) {
    return tensor && tensor->memory == Memory::kDevice;
  };
  return step.q && !on_device(step.q) && !on_device(step.k) && !on_device(step.v) && step.q->shape[0] <= UINT16_MAX &&
         bytes_of(step.q) <= abi::kMostStagedQBytes && bytes_of(step.k) <= abi::kMostStagedKBytes;
}

void set_options(Job& job, const Step& step, const CacheConfig& cache) {
  const AttentionOptions& options = step.options;
  const Rope rope = options.rope.value_or(Rope{});
  abi::StepArgs& args = job.args;
  const LayerConfig layer = cache.layer(step.layer);
  args.group = step.q ? step.q->shape[1] / layer.kv_heads : 0;
  args.window = step.q ? window_of(layer, options.window) : abi::Window{};
  args.scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(layer.head_dim)));
  args.softcap = options.softcap;
  args.rope_pairs = rope.inv_freq.size();
  args.rope_interleaved = rope.interleaved;
  args.rope_magnitude = rope.magnitude;
  args.has_sinks = step.q && !options.sinks.empty();
  job.constants.assign(rope.inv_freq.begin(), rope.inv_freq.end());
  if (args.has_sinks) job.constants.insert(job.constants.end(), options.sinks.begin(), options.sinks.end());
}

template <typename Call>
std::unique_ptr<Job> start_job(const Call& call, const Outputs& outputs) {
  auto job = std::make_unique<Job>();
  job->outputs = outputs;
  job->layer = call.layer;
  const CacheScales scales = call.cache_scales && !call.cache_scales->as_stored ? *call.cache_scales : CacheScales{};
  job->args.k_scale = scales.k;
  job->args.v_scale = scales.v;
  job->args.output_dtype = (outputs.out ? outputs.out : outputs.k_rd).value_or(Tensor{}).dtype;
  return job;
}

}  // namespace

std::unique_ptr<Job> make_job(const Step& step, const CacheConfig& cache, BufferPool& buffers) {
  auto job = start_job(step, outputs_of(step, cache));
  set_options(*job, step, cache);

  const Destinations to = step.destinations.value_or(Destinations{.memory = Memory::kHost});
  Outputs& outputs = job->outputs;
  for (auto* tensor : {&outputs.out, &outputs.k_rd, &outputs.v_rd, &outputs.lse}) {
    if (*tensor) (*tensor)->memory = to.memory;
  }
  Stager stager(*job, staged_bytes(step.q) + staged_bytes(step.k) + staged_bytes(step.v), buffers);
  abi::StepArgs& args = job->args;
  args.input_dtype = (step.q ? step.q : step.k)->dtype;
  if (is_worth_staging(step)) args.staged_tokens = step.q->shape[0];
  if (step.late_positions) args.positions = reinterpret_cast<const uint32_t*>(step.late_positions->values.data());
  args.q = stager.input(step.q);
  args.k = stager.input(step.k);
  args.v = stager.input(step.v);
  args.out = stager.output(outputs.out, to.out);
  args.k_rd = stager.output(outputs.k_rd, to.k_rd);
  args.v_rd = stager.output(outputs.v_rd, to.v_rd);
  args.lse = static_cast<float*>(stager.output(outputs.lse, to.lse));
  return job;
}

std::unique_ptr<Job> make_job(const CacheRead& read, const CacheConfig& cache, BufferPool& buffers) {
  auto job = start_job(read, outputs_of(read, cache));
  Stager stager(*job, 0, buffers);
  job->args.k_rd = stager.output(job->outputs.k_rd);
  job->args.v_rd = stager.output(job->outputs.v_rd);
  return job;
}

void make_read_only(Job& job) {
  job.args.k = job.args.v = nullptr;
  if (!job.outputs.k_rd) return;
  job.read_back = std::make_unique<Job>();
  job.read_back->stream = job.stream;
  abi::StepArgs& read = job.read_back->args;
  job.read_back->layer = job.layer;
  read.k_scale = job.args.k_scale;
  read.v_scale = job.args.v_scale;
  read.output_dtype = job.args.output_dtype;
  read.k_rd = std::exchange(job.args.k_rd, nullptr);
  read.v_rd = std::exchange(job.args.v_rd, nullptr);
}

}  // namespace attnd
