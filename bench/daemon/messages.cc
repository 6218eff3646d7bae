#include "attnd/bench/daemon/messages.h"

namespace attnd::bench {
namespace {

void set_tensor(v1::Tensor& wire, const Tensor& tensor, bool with_data) {
  wire.set_dtype(static_cast<v1::DType>(tensor.dtype));
  wire.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  if (with_data) wire.set_data(tensor.data.data(), tensor.data.size());
}

}  // namespace

client::Step to_wire(const Step& step, bool with_data) {
  client::Step wire;
  wire.set_layer(step.layer);
  for (const Row& row : step.rows) {
    v1::Row& added = client::add_row(wire, row.sequence, row.position, row.tokens);
    if (!row.page_table) continue;
    added.mutable_page_table()->mutable_pages()->Assign(row.page_table->pages.begin(), row.page_table->pages.end());
  }
  if (step.q) set_tensor(*wire.mutable_q(), *step.q, with_data);
  if (step.k) set_tensor(*wire.mutable_k(), *step.k, with_data);
  if (step.v) set_tensor(*wire.mutable_v(), *step.v, with_data);
  if (step.options.window != 0) wire.mutable_options()->set_window(step.options.window);
  if (step.cache_scales) {
    wire.mutable_cache_scales()->set_k(step.cache_scales->k);
    wire.mutable_cache_scales()->set_v(step.cache_scales->v);
  }
  wire.set_skip_read_back(step.skip_read_back);
  return wire;
}

void append_results(const client::Reply& reply, Qkv<Bytes>& results) {
  const Qkv<const v1::Tensor*> tensors = {&reply.out(), &reply.k_rd(), &reply.v_rd()};
  for (const Part part : {kQ, kK, kV}) {
    const auto bytes = std::as_bytes(std::span(tensors[part]->data()));
    results[part].insert(results[part].end(), bytes.begin(), bytes.end());
  }
}

}  // namespace attnd::bench
