// The way to one daemon. Any thread may use it. Schedulers do not include this.
#pragma once

#include <google/protobuf/message.h>

#include <memory>
#include <mutex>
#include <string>

#include "attnd/client/client.h"
#include "attnd/client/waiting.h"
#include "attnd/common/fork_guard.h"

namespace attnd::client {

using Message = google::protobuf::Message;

class Connection {
 public:
  Connection(std::string address, std::chrono::milliseconds timeout, const Credentials& credentials,
             std::chrono::milliseconds reconnect_timeout);

  // With the same settings, and a socket of its own.
  std::shared_ptr<Connection> another() const;

  const std::string& address() const { return settings_.address; }
  const std::string& token() const { return settings_.token; }  // empty if there is none
  std::chrono::milliseconds timeout() const { return settings_.timeout; }
  std::chrono::milliseconds reconnect_timeout() const { return settings_.reconnect_timeout; }

  // Throws Refused in the child of a fork().
  void check_not_inherited() const;
  std::shared_ptr<grpc::Channel> channel();
  // The next call gets a new socket, with no back-off to sit out. Calls in progress keep the old one.
  void reconnect();

  // Sends the request once, and waits for the reply. It is for calls that have no place in a session's order.
  void call(const Message& request, Message& reply, std::chrono::milliseconds timeout);

  // What it was given, with the files read.
  struct Settings {
    std::string address;
    std::chrono::milliseconds timeout;
    std::chrono::milliseconds reconnect_timeout;
    std::string token;
    bool has_tls = false;
    std::string ca, cert, key, server_name;
  };
  explicit Connection(Settings settings) : settings_(std::move(settings)) {}

 private:
  const Settings settings_;
  const ForkGuard fork_guard_;
  std::mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace attnd::client
