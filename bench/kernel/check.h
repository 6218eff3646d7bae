// Holds a step's results against the float64 reference.
#pragma once

#include <map>
#include <vector>

#include "attnd/bench/kernel/workload.h"

namespace attnd::bench {

class Checker {
 public:
  explicit Checker(const Workload& workload);

  // Returns the worst relative error among a sample of the outputs, spread over rows, tokens and heads.
  // Throws std::runtime_error if that is over the tolerance, or if k_rd or v_rd is not exact in every byte.
  double check(Turn turn, const Qkv<Bytes>& results);

 private:
  // Some query heads of one token, which share a K/V head.
  struct Sample {
    uint32_t row;
    uint32_t position;
    uint32_t kv_head;
    uint32_t first_head;
    uint32_t heads;
  };

  std::vector<float> as_cached(std::span<const std::byte> bytes, Part part) const;
  std::span<const std::byte> heads_of(std::span<const std::byte> vectors, size_t first, size_t count) const;
  std::vector<double> expected(Turn turn, const Sample& sample) const;

  const Workload& workload_;
  const Case& shape_;
  std::vector<Sample> samples_;
  std::map<Turn, std::vector<std::vector<double>>> expected_;  // by sample
};

}  // namespace attnd::bench
