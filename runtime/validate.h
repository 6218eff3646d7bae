// The rules that a call must meet whatever the cache holds: all that is malformed or over a limit by itself.
#pragma once

#include <chrono>
#include <span>
#include <string_view>

#include "attnd/runtime/config.h"
#include "attnd/runtime/refuse.h"
#include "attnd/runtime/step.h"

namespace attnd {

Objection validate(const Step& step, const CacheConfig& cache, const Limits& limits);
// All of that but the tensors' data.
Objection validate_outline(const Step& step, const CacheConfig& cache, const Limits& limits);
Objection validate(const Truncation& truncation, const CacheConfig& cache, const Limits& limits);
Objection validate(const CacheRead& read, const CacheConfig& cache, const Limits& limits);
// What is left to check once the engine has filled in `at_end` and `to_end`.
Objection validate_placed(std::span<const Row> rows, const CacheConfig& cache, const Limits& limits);
Objection validate_placed(const CacheRead& read, const CacheConfig& cache, const Limits& limits);
Objection validate_fork(std::span<const SequenceId> targets, std::optional<uint32_t> length, const Limits& limits);
Objection validate(std::span<const KeptPath> paths, const Limits& limits);
Objection validate(std::span<const PageKey> keys, const CacheConfig& cache, const Limits& limits);
Objection validate_list(std::span<const SequenceId> sequences, const Limits& limits);
Objection validate_name(std::string_view name);
Objection validate_lease(std::chrono::milliseconds lease);

// The tensors that a well-formed call returns: their types and shapes, with no data.
Outputs outputs_of(const Step& step, const CacheConfig& cache);
Outputs outputs_of(const CacheRead& read, const CacheConfig& cache);

// What a tensor's type and shape call for; 0 if it is absent.
uint64_t bytes_of(const std::optional<Tensor>& tensor);

}  // namespace attnd
