#include "attnd/client/channel/transfer.h"

#include <grpcpp/support/status_code_enum.h>

#include "attnd/client/channel/rpc.h"
#include "attnd/common/file.h"

namespace attnd::client {
namespace {

constexpr uint64_t kMostPieceBytes = 1 << 20;
constexpr uint64_t kFramingBytes = 32;

// One streaming call, in its caller's thread.
class Transfer {
 public:
  Transfer(Connection& connection, const char* method) : connection_(connection), rpc_(connection, method) {}

  // With no request, it ends the stream. False if the daemon has ended the call.
  bool write(const Message* request) {
    await([&] { return rpc_.can_write(); });
    if (!rpc_.can_write()) return false;
    rpc_.write(request);
    return true;
  }

  void read(Message& reply) {
    bool has_come = false;
    await([&] { return has_come = has_come || rpc_.read(reply); });
    if (!has_come) rpc_.throw_failure();
  }

  // Ends the stream, and waits for the daemon to end the call.
  void finish() {
    write(nullptr);
    await([] { return false; });
  }

 private:
  void await(auto done) {
    Interruptible::check();
    const auto is_done = [&] { return done() || rpc_.is_over(); };
    const auto wait_until = [&](Clock::time_point end) {
      rpc_.handle(rpc_.wait(end));
      return is_done();
    };
    if (is_done() || Interruptible::wait(time_after(connection_.timeout()), wait_until)) return;
    throw timed_out(connection_.address());
  }

  Connection& connection_;
  Rpc rpc_;
};

}  // namespace

v1::Contents save_to(Connection& connection, uint64_t handle, const std::filesystem::path& path) try {
  ReplacingFile file(path);
  Transfer transfer(connection, "Save");
  v1::SaveRequest request;
  request.set_handle(handle);
  if (transfer.write(&request)) transfer.write(nullptr);
  v1::SaveResponse reply;
  uint64_t bytes = 0;
  while (!reply.has_contents()) {
    transfer.read(reply);
    file.write(std::as_bytes(std::span(reply.data())));
    bytes += reply.data().size();
  }
  if (bytes != reply.contents().bytes())
    throw OutcomeUnknown(grpc::INTERNAL, "the daemon sent another number of bytes than it says", connection.address());
  file.commit();
  return reply.contents();
} catch (const OutcomeUnknown&) {
  connection.reconnect();
  throw;
}

v1::Contents restore_from(Connection& connection, uint64_t handle, const std::filesystem::path& path,
                          const v1::Limits& limits, const std::function<bool()>& confirm) try {
  const OpenFile file(path, O_RDONLY);
  Transfer transfer(connection, "Restore");
  v1::RestoreRequest request;
  request.set_handle(handle);
  std::string& data = *request.mutable_data();
  do {
    data.resize(std::min(kMostPieceBytes, limits.message_bytes() - kFramingBytes));
    data.resize(file.read(std::as_writable_bytes(std::span(data))));
    request.set_prepare(confirm && data.empty());
    if (!transfer.write(&request)) break;
    request.clear_handle();
  } while (!data.empty());
  v1::RestoreResponse reply;
  if (confirm) {
    transfer.read(reply);
    if (!confirm()) {
      transfer.finish();
      return {};
    }
    request.Clear();
    request.set_commit(true);
    transfer.write(&request);
  }
  transfer.write(nullptr);
  transfer.read(reply);
  return reply.contents();
} catch (const OutcomeUnknown&) {
  connection.reconnect();
  throw;
}

}  // namespace attnd::client
