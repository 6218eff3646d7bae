#include "attnd/server/lane/lanes.h"

#include "attnd/server/lane/lane.h"

namespace attnd::server {

Lanes::Lanes(Listener& listener, Admission& admission, LaneFlags flags)
    : admission_(admission),
      flags_(std::move(flags)),
      acceptor_(listener.accept_all(std::bind_front(&Lanes::start, this))) {}

Lanes::~Lanes() {
  acceptor_ = {};
  for (Served& served : served_) served.thread.request_stop();
}

void Lanes::start(lane::FileDescriptor client) {
  served_.remove_if([](const Served& served) { return served.is_over || !served.thread.joinable(); });
  if (served_.size() >= flags_.most) return lane::send_welcome(client, 0, lane::FileDescriptor());
  auto lane = std::make_unique<Lane>(admission_, std::move(client), flags_.bytes);
  Served& served = served_.emplace_back();
  served.thread = std::jthread([&served, lane = std::move(lane)](const std::stop_token& stop) mutable {
    lane->serve(stop);
    lane.reset();
    served.is_over = true;
  });
}

}  // namespace attnd::server
