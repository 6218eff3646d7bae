#pragma once

#include <deque>
#include <vector>

#include "attnd/runtime/engine.h"
#include "attnd/tests/engine/harness/call.h"

namespace attnd::testing {

// A call as the engine takes it: a Step, and the memory that the Step points into.
class Request {
 public:
  // The call has its data and its input dtype.
  Request(Engine& engine, const CacheConfig& cache, std::optional<CacheScales> scales, Rows rows, Call call);
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  const Rows& rows() const { return rows_; }
  const Call& call() const { return call_; }  // its data rounded, as the engine gets it
  Step& step() { return step_; }

  // Spoils the host tensors, which the engine must have copied by the time `submit` returns.
  void overwrite_host_inputs();

  // Throws if a result is missing, unasked for or misshapen, or if bytes after a destination were written.
  Reply unpack(const Outputs& outputs) const;

 private:
  struct Expected {
    const char* name;
    bool present;
    DType dtype;
    std::array<uint32_t, 3> shape;
    Buffer destination;

    size_t bytes() const { return size_t{size_of(dtype)} * shape[0] * shape[1] * shape[2]; }
  };

  Tensor place(Engine& engine, Values& values, std::array<uint32_t, 3> shape);
  std::span<std::byte> make_destination(Engine& engine, Expected& result) const;
  Values unpack(const Expected& expected, const std::optional<Tensor>& tensor) const;

  Rows rows_;
  Call call_;
  std::vector<Row> engine_rows_;
  std::deque<std::vector<std::byte>> host_inputs_;
  std::vector<Buffer> input_buffers_;
  Expected out_, k_rd_, v_rd_, lse_;
  Step step_;
};

}  // namespace attnd::testing
