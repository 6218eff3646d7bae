#include "attnd/client/channel/connection.h"

#include <grpcpp/create_channel.h>

#include "attnd/client/channel/rpc.h"
#include "attnd/proto/channel/after_fork.h"
#include "attnd/proto/channel/secrets.h"
#include "attnd/proto/channel/start.h"

namespace attnd::client {
namespace {

void read_credentials(const Credentials& from, Connection::Settings& to) {
  channel::start_grpc();
  if (from.tls_cert.has_value() != from.tls_key.has_value()) {
    throw std::runtime_error("a client's TLS certificate and its key must be given together");
  }
  to.has_tls = from.tls || from.tls_ca || from.tls_cert || from.tls_server_name;
  to.server_name = from.tls_server_name.value_or("");
  if (from.token_file) to.token = channel::read_token(*from.token_file);
  if (from.tls_ca) to.ca = channel::read_certificates(*from.tls_ca);
  if (from.tls_cert) to.cert = channel::read_certificates(*from.tls_cert);
  if (from.tls_key) to.key = channel::read_private_key(*from.tls_key, to.cert);
}

// gRPC reads an address as a URI.
std::string target_of(const std::string& address) {
  if (!address.starts_with("unix:")) return address;
  std::string target;
  for (const char c : address) target += c == '%' ? "%25" : c == '?' ? "%3F" : c == '#' ? "%23" : std::string(1, c);
  return target;
}

std::shared_ptr<grpc::Channel> dial(const Connection::Settings& settings) {
  const channel::ForkLock no_fork;
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);               // the retry layer buffers every message that is sent
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);  // by default a restart can go unseen for two minutes
  if (!settings.server_name.empty()) arguments.SetSslTargetNameOverride(settings.server_name);
  const auto credentials = settings.has_tls ? grpc::SslCredentials({settings.ca, settings.key, settings.cert})
                                            : grpc::InsecureChannelCredentials();
  std::shared_ptr<grpc::Channel> made = grpc::CreateCustomChannel(target_of(settings.address), credentials, arguments);
  return {made.get(), [made](grpc::Channel*) mutable {
            const channel::ForkLock no_fork;
            made.reset();
          }};
}

}  // namespace

Connection::Connection(std::string address, std::chrono::milliseconds timeout, const Credentials& credentials,
                       std::chrono::milliseconds reconnect_timeout)
    : Connection([&] {
        Settings settings{std::move(address), timeout, reconnect_timeout};
        read_credentials(credentials, settings);
        return settings;
      }()) {}

std::shared_ptr<Connection> Connection::another() const { return make_unforkable<Connection>(settings_); }

void Connection::check_not_inherited() const {
  if (!fork_guard_.is_inherited()) return;
  throw Refused(grpc::ABORTED, "stale-handle", "the client belongs to the process that forked this one: connect anew",
                address());
}

std::shared_ptr<grpc::Channel> Connection::channel() {
  check_not_inherited();
  const channel::ForkLock no_fork;
  const std::scoped_lock lock(mutex_);
  if (!channel_) channel_ = dial(settings_);
  return channel_;
}

void Connection::reconnect() {
  const channel::ForkLock no_fork;
  const std::scoped_lock lock(mutex_);
  channel_.reset();
}

void Connection::call(const Message& request, Message& reply, std::chrono::milliseconds timeout) try {
  Rpc rpc(*this, request);
  const bool is_over = Interruptible::wait(time_after(timeout), [&](Clock::time_point end) {
    rpc.handle(rpc.wait(end));
    return rpc.is_over();
  });
  if (!is_over) throw timed_out(address());
  if (!rpc.read(reply)) rpc.throw_failure();
} catch (const OutcomeUnknown&) {
  reconnect();
  throw;
}

}  // namespace attnd::client
