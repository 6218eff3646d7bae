#include "attnd/bench/daemon/over_daemon.h"

#include <grpcpp/channel.h>

#include "attnd/bench/daemon/many_clients.h"
#include "attnd/bench/daemon/messages.h"
#include "attnd/proto/attention.grpc.pb.h"
#include "attnd/runtime/queue/stream_copy.h"

namespace attnd::bench {
namespace {

// One gRPC call a step.
class Unary {
 public:
  explicit Unary(const client::Session& session) : handle_(session.handle()), stub_(session.client().channel()) {}

  void send(client::Step& step) {
    step.set_handle(handle_);
    grpc::ClientContext context;
    client::throw_on_error(stub_.AppendAttend(&context, step, &reply_), context);
  }
  client::Reply receive() { return std::move(reply_); }

 private:
  uint64_t handle_;
  v1::AttentionService::Stub stub_;
  client::Reply reply_;
};

// Session::step, which is what a call from Python makes.
struct InOrder {
  void send(client::Step& step) { reply = session.step(step); }
  client::Reply receive() { return std::move(reply); }

  const client::Session& session;
  client::Reply reply;
};

// Steps go through one of those two, a client::Stream or a client::Lane.
template <typename Pipe>
class DaemonRoute : public Route {
 public:
  DaemonRoute(const Workload& workload, Pipe pipe, bool echoes) : echoes_(echoes), pipe_(std::move(pipe)) {
    for (uint32_t input = 0; input < workload.inputs().size(); ++input) {
      requests_.push_back(to_wire(workload.step({0, input})));
    }
  }

  void send(Turn turn) override {
    client::Step& request = requests_[turn.input];
    request.set_layer(turn.layer);
    pipe_.send(request);
  }

  void receive() override { reply_ = pipe_.receive(); }

  void read_results(Qkv<Bytes>& results) override {
    results = {};
    append_results(reply_, results);
  }

  bool echoes() const override { return echoes_; }

 private:
  bool echoes_;
  std::vector<client::Step> requests_;  // by input
  Pipe pipe_;
  client::Reply reply_;
};

// As in a round trip, writing the inputs to where the GPU will read them is part of making them. So is the
// message, which a scheduler knows before it has q.
class InPlaceRoute : public Route {
 public:
  InPlaceRoute(const Workload& workload, client::Lane lane) : workload_(workload), lane_(std::move(lane)) {}

  void prepare(Turn turn) override {
    request_.set_layer(turn.layer);
    const client::Lane::Inputs to = lane_.prepare(request_);
    const Qkv<Bytes>& inputs = workload_.inputs()[turn.input];
    stream_copy(inputs[kQ], to.q.data());
    stream_copy(inputs[kK], to.k.data());
    stream_copy(inputs[kV], to.v.data());
  }

  void send(Turn /*turn*/) override { lane_.commit(); }
  void receive() override { results_ = lane_.receive_in_place(); }

  void read_results(Qkv<Bytes>& results) override {
    const auto copy = [](std::span<const std::byte> bytes) { return Bytes(bytes.begin(), bytes.end()); };
    results = {copy(results_.out), copy(results_.k_rd), copy(results_.v_rd)};
  }

 private:
  const Workload& workload_;
  client::Lane lane_;
  client::Step request_ = to_wire(workload_.step({0, 0}));
  client::Lane::Results results_ = {};
};

std::vector<std::string> flags_for(const Workload& workload, const std::string& backend) {
  const CacheConfig& cache = workload.cache();
  std::vector<std::string> flags = {"--backend=" + backend,
                                    "--look-ahead=off",
                                    "--lane-size=40MiB",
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
  client::Lane lane = session_->lane(daemon_.lane_path());
  workload.load_histories([&](const Step& step) {
    client::Step wire = to_wire(step, /*with_data=*/false);
    const client::Lane::Inputs to = lane.prepare(wire);
    std::ranges::copy(step.k->data, to.k.data());
    std::ranges::copy(step.v->data, to.v.data());
    lane.commit();
  });
  while (lane.in_flight() > 0) lane.receive();
}

OverDaemon::OverDaemon(const Workload& workload)
    : workload_(workload),
      echoes_(true),
      daemon_("attnd-echo", {}),
      session_(std::make_unique<client::Session>(client::Client(daemon_.address()).open("bench"))) {}

OverDaemon::~OverDaemon() = default;

std::unique_ptr<Route> OverDaemon::route(Way way) {
  const auto through = [&]<typename Pipe>(Pipe pipe) -> std::unique_ptr<Route> {
    return std::make_unique<DaemonRoute<Pipe>>(workload_, std::move(pipe), echoes_);
  };
  switch (way) {
    case Way::kCall: return through(Unary(*session_));
    case Way::kStream: return through(session_->stream());
    case Way::kLane: return through(session_->lane(daemon_.lane_path()));
    case Way::kLaneInPlace: return std::make_unique<InPlaceRoute>(workload_, session_->lane(daemon_.lane_path()));
    case Way::kManyClients: return many_clients_route(workload_, daemon_.address(), echoes_);
    default:
      const client::Client client = session_->client();
      *session_ =
          client.open("bench", {}, {.lane = way == Way::kSessionLane ? client.lane(daemon_.lane_path()) : nullptr});
      return through(InOrder{*session_});
  }
}

}  // namespace attnd::bench
