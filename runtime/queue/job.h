// A job is an accepted step or cache read, from its arguments to its results.
#pragma once

#include <condition_variable>
#include <memory>
#include <vector>

#include "attnd/kernels/abi/command.h"
#include "attnd/runtime/cache/sequence_table.h"
#include "attnd/runtime/plan/shape.h"
#include "attnd/runtime/queue/buffer_pool.h"
#include "attnd/runtime/step.h"

namespace attnd {

struct Job {
  abi::StepArgs args = {};  // but for `constants` and where its layer is, which the ring writer fills in
  uint32_t layer = 0;
  std::vector<float> constants;  // the rotary frequencies, then the sinks
  Buffer staging;                // the tensors that are not used in place
  Outputs outputs;
  std::optional<CudaStream> stream;  // to launch it in, if the backend joins streams
  std::unique_ptr<Job> read_back;    // of a repeated step: it runs first, and fills this job's k_rd and v_rd

  // Set on acceptance.
  Handle handle{};
  std::shared_ptr<StepShape> shape;
  bool needs_fence = false;  // as the PageStore says
  Copies copies;
  // Jobs with the same number and different handles write no page that another touches. None means that it may.
  std::optional<uint64_t> handovers;

  // The batcher's, under its lock.
  uint64_t number = 0;  // from 1, in the order of acceptance
  Times times;
  uint64_t commands_end = 0;  // the job is done when every command before this one is
  bool launched = false;      // in its stream, if it has one
  bool done = false;
  std::condition_variable woken;
};

// The call must be valid. These copy the host tensors, so they are best called with no lock held.
std::unique_ptr<Job> make_job(const Step& step, const CacheConfig& cache, BufferPool& buffers);
std::unique_ptr<Job> make_job(const CacheRead& read, const CacheConfig& cache, BufferPool& buffers);

// Makes a step's job into one that writes nothing to the cache, and gives the same results.
void make_read_only(Job& job);

}  // namespace attnd
