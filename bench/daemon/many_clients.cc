#include "attnd/bench/daemon/many_clients.h"

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "attnd/bench/daemon/messages.h"

namespace attnd::bench {
namespace {

class Member {
 public:
  Member(const Workload& workload, uint32_t row, const std::string& address)
      : session_(client::Client(address).open("bench-" + std::to_string(row))), stream_(session_.stream()) {
    for (uint32_t input = 0; input < workload.inputs().size(); ++input) {
      requests_.push_back(to_wire(workload.step_of_row({0, input}, row)));
    }
    client::Step with_table = requests_.front();
    const std::vector<PageId>& table = workload.table(row);
    with_table.mutable_rows(0)->mutable_page_table()->mutable_pages()->Assign(table.begin(), table.end());
    session_.step(with_table);
  }

  std::future<client::Reply> send(Turn turn) {
    const std::scoped_lock lock(mutex_);
    steps_.emplace_back([this, turn] {
      requests_[turn.input].set_layer(turn.layer);
      stream_.send(requests_[turn.input]);
      return stream_.receive();
    });
    more_.notify_one();
    return steps_.back().get_future();
  }

 private:
  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (more_.wait(lock, stop, [&] { return !steps_.empty(); })) {
      auto step = std::move(steps_.front());
      steps_.pop_front();
      lock.unlock();
      step();
      lock.lock();
    }
  }

  client::Session session_;
  client::Stream stream_;
  std::vector<client::Step> requests_;  // by input
  std::mutex mutex_;
  std::condition_variable_any more_;
  std::deque<std::packaged_task<client::Reply()>> steps_;
  std::jthread thread_{[this](const std::stop_token& stop) { work(stop); }};
};

class ManyClientsRoute : public Route {
 public:
  ManyClientsRoute(const Workload& workload, const std::string& address, bool echoes) : echoes_(echoes) {
    for (uint32_t row = 0; row < workload.shape().rows.size(); ++row) members_.emplace_back(workload, row, address);
  }

  void send(Turn turn) override {
    for (Member& member : members_) in_flight_.push_back(member.send(turn));
  }

  void receive() override {
    replies_.clear();
    for (; replies_.size() < members_.size(); in_flight_.pop_front()) replies_.push_back(in_flight_.front().get());
  }

  void read_results(Qkv<Bytes>& results) override {
    results = {};
    for (const client::Reply& reply : replies_) append_results(reply, results);
  }

  bool echoes() const override { return echoes_; }

 private:
  bool echoes_;
  std::deque<Member> members_;
  std::deque<std::future<client::Reply>> in_flight_;
  std::vector<client::Reply> replies_;
};

}  // namespace

std::unique_ptr<Route> many_clients_route(const Workload& workload, const std::string& address, bool echoes) {
  return std::make_unique<ManyClientsRoute>(workload, address, echoes);
}

}  // namespace attnd::bench
