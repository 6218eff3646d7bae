#include "attnd/server/rpc/call_threads.h"

#include <grpcpp/server.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <climits>
#include <mutex>
#include <system_error>
#include <utility>

#include "attnd/server/base/every.h"
#include "attnd/server/host/host_limits.h"

namespace attnd::server {
namespace {

// The quota counts each thread that fails to start for ever, so a passing shortage would leave a daemon that takes no
// call again. So the calls are counted here, and the quota is only a switch: all or nothing.
class Counter final : public grpc::Server::GlobalCallbacks {
 public:
  Counter(std::unique_ptr<grpc::ResourceQuota> quota, uint64_t most) : quota_(std::move(quota)), most_(most) {}

  void PreSynchronousRequest(grpc::ServerContext* /*context*/) override {
    if (++calls_ == most_) set_quota();
  }
  void PostSynchronousRequest(grpc::ServerContext* /*context*/) override {
    if (calls_-- == most_) set_quota();
  }

 private:
  void set_quota() {
    const std::scoped_lock lock(mutex_);
    quota_->SetMaxThreads(calls_ < most_ ? INT_MAX : 1);
  }

  const std::unique_ptr<grpc::ResourceQuota> quota_;
  const uint64_t most_;
  std::atomic<uint64_t> calls_ = 0;
  std::mutex mutex_;
};

}  // namespace

void limit_call_threads(std::unique_ptr<grpc::ResourceQuota> quota, uint64_t most) {
  grpc::Server::SetGlobalCallbacks(new Counter(std::move(quota), most));  // it must outlive the server
}

std::jthread watch_thread_limit() {
  return every(std::chrono::seconds(1), [has_warned = false]() mutable {
    try {
      std::thread([] {}).join();
      has_warned = false;
    } catch (const std::system_error& error) {
      if (!std::exchange(has_warned, true)) spdlog::warn("new calls may get no thread: {}", cause_of(error));
    }
  });
}

}  // namespace attnd::server
