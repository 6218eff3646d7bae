#include "attnd/server/lanes.h"

#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include "attnd/server/lane.h"

namespace attnd::server {

Lanes::Lanes(Engine& engine, LaneFlags flags)
    : engine_(engine),
      description_(engine.describe()),
      flags_(std::move(flags)),
      listener_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  const sockaddr_un address = lane::unix_address(*flags_.path);
  unlink(address.sun_path);
  lane::require(bind(listener_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 &&
                    listen(listener_.get(), SOMAXCONN) == 0,
                fmt::format("listen on {:?}", *flags_.path));
  acceptor_ = std::jthread([this](const std::stop_token& stop) { accept_all(stop); });
}

Lanes::~Lanes() {
  unlink(flags_.path->c_str());
  acceptor_ = {};
  for (Served& served : served_) served.thread.request_stop();
}

void Lanes::accept_all(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { shutdown(listener_.get(), SHUT_RDWR); });
  while (true) {
    lane::FileDescriptor client(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (stop.stop_requested()) return;
    if (client.get() < 0) {  // out of descriptors, most likely, which takes time to pass
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      continue;
    }
    try {
      start(std::move(client));
    } catch (const std::exception& error) {
      spdlog::warn("a client got no lane: {}", error.what());
    }
  }
}

void Lanes::start(lane::FileDescriptor client) {
  served_.remove_if([](const Served& served) { return served.is_over || !served.thread.joinable(); });
  if (served_.size() >= flags_.most) return lane::send_welcome(client, 0, lane::FileDescriptor());
  auto lane = std::make_unique<Lane>(engine_, description_, std::move(client), flags_.bytes);
  Served& served = served_.emplace_back();
  served.thread = std::jthread([&served, lane = std::move(lane)](const std::stop_token& stop) mutable {
    lane->serve(stop);
    lane.reset();
    served.is_over = true;
  });
}

}  // namespace attnd::server
