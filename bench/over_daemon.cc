#include "attnd/bench/over_daemon.h"

#include "attnd/client/client.h"

namespace attnd::bench {
namespace {

void set_tensor(v1::Tensor& wire, const Tensor& tensor) {
  wire.set_dtype(static_cast<v1::DType>(tensor.dtype));
  wire.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  wire.set_data(tensor.data.data(), tensor.data.size());
}

// Only the fields that a workload uses.
client::Step to_wire(const Step& step) {
  client::Step wire;
  wire.set_layer(step.layer);
  for (const Row& row : step.rows) {
    v1::Row& added = client::add_row(wire, row.sequence, row.position, row.tokens);
    if (!row.page_table) continue;
    added.mutable_page_table()->mutable_pages()->Assign(row.page_table->pages.begin(), row.page_table->pages.end());
  }
  if (step.q) set_tensor(*wire.mutable_q(), *step.q);
  if (step.k) set_tensor(*wire.mutable_k(), *step.k);
  if (step.v) set_tensor(*wire.mutable_v(), *step.v);
  if (step.options.window != 0) wire.mutable_options()->set_window(step.options.window);
  if (step.cache_scales) {
    wire.mutable_cache_scales()->set_k(step.cache_scales->k);
    wire.mutable_cache_scales()->set_v(step.cache_scales->v);
  }
  wire.set_skip_read_back(step.skip_read_back);
  return wire;
}

// Steps go through a client::Stream or client::Lane, or else as unary calls.
template <typename Pipe>
class DaemonRoute : public Route {
 public:
  DaemonRoute(const Workload& workload, const client::Session& session, std::optional<Pipe> pipe, bool echoes = false)
      : echoes_(echoes), session_(session), pipe_(std::move(pipe)) {
    for (uint32_t input = 0; input < workload.inputs().size(); ++input) {
      requests_.push_back(to_wire(workload.step({0, input})));
    }
  }

  void send(Turn turn) override {
    client::Step& request = requests_[turn.input];
    request.set_layer(turn.layer);
    if (pipe_) {
      pipe_->send(request);
    } else {
      reply_ = session_.step(request);
    }
  }

  void receive() override {
    if (pipe_) reply_ = pipe_->receive();
  }

  void read_results(Qkv<Bytes>& results) override {
    const Qkv<const v1::Tensor*> tensors = {&reply_.out(), &reply_.k_rd(), &reply_.v_rd()};
    for (const Part part : {kQ, kK, kV}) {
      const auto bytes = std::as_bytes(std::span(tensors[part]->data()));
      results[part].assign(bytes.begin(), bytes.end());
    }
  }

  bool echoes() const override { return echoes_; }

 private:
  bool echoes_;
  const client::Session& session_;
  std::vector<client::Step> requests_;  // by input
  std::optional<Pipe> pipe_;
  client::Reply reply_;
};

std::vector<std::string> flags_for(const Workload& workload, const std::string& backend) {
  const CacheConfig& cache = workload.cache();
  std::vector<std::string> flags = {"--backend=" + backend,
                                    "--layers=" + std::to_string(cache.layers),
                                    "--kv-heads=" + std::to_string(cache.kv_heads),
                                    "--head-dim=" + std::to_string(cache.head_dim),
                                    "--kv-dtype=" + std::string(name_of(cache.dtype)),
                                    "--page-size=" + std::to_string(cache.page_size),
                                    "--pages=" + std::to_string(cache.pages),
                                    "--scheduler-pages=" + std::to_string(cache.scheduler_pages)};
  if (workload.shape().batch_invariant) flags.emplace_back("--batch-invariant");
  return flags;
}

}  // namespace

OverDaemon::OverDaemon(const Workload& workload, const std::string& backend)
    : workload_(workload),
      daemon_("attnd", flags_for(workload, backend)),
      session_(std::make_unique<client::Session>(client::Client(daemon_.address()).open("bench"))) {
  // Enough to overlap sending with appending, and too few for the loading to set the daemon's peak memory.
  constexpr size_t kInFlight = 2;
  client::Stream stream = session_->stream();
  workload.load_histories([&](const Step& step) {
    if (stream.in_flight() == kInFlight) stream.receive();
    client::Step wire = to_wire(step);
    stream.send(wire);
  });
  stream.finish();
}

OverDaemon::OverDaemon(const Workload& workload)
    : workload_(workload),
      echoes_(true),
      daemon_("attnd-echo", {}),
      session_(std::make_unique<client::Session>(client::Client(daemon_.address()).open("bench"))) {}

OverDaemon::~OverDaemon() = default;

std::unique_ptr<Route> OverDaemon::route(Way way) {
  if (way == Way::kLane) {
    return std::make_unique<DaemonRoute<client::Lane>>(workload_, *session_, session_->lane(daemon_.lane_path()));
  }
  auto stream = way == Way::kStream ? std::optional(session_->stream()) : std::nullopt;
  return std::make_unique<DaemonRoute<client::Stream>>(workload_, *session_, std::move(stream), echoes_);
}

}  // namespace attnd::bench
