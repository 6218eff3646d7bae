// A scheduler's side of attention.proto. Calls throw Refused or OutcomeUnknown (errors.h).
//
//   Session session = Client("127.0.0.1:50051").open("my-scheduler");
//   Step step;
//   add_row(step, sequence, position);
//   *step.mutable_q() = encode(q, {1, 32, 128}, v1::DTYPE_BF16);  // and k and v
//   std::vector<float> out = decode(session.step(step).out());
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "attnd/client/errors.h"
#include "attnd/client/tensor.h"
#include "attnd/proto/attention.pb.h"

namespace grpc {
class Channel;
}

namespace attnd::client {

using Step = v1::AppendAttendRequest;
using Reply = v1::AppendAttendResponse;

inline constexpr const char* kDefaultAddress = "127.0.0.1:50051";

// Returns the new row, for its other fields.
v1::Row& add_row(Step& step, uint64_t sequence, uint32_t position, uint32_t tokens = 1);

// What a daemon may ask for. Files are read once, and those of TLS are PEM.
struct Credentials {
  std::optional<std::string> token_file;
  bool tls = false;                     // which each of the rest implies
  std::optional<std::string> tls_ca;    // the certificates to trust; default: the system's
  std::optional<std::string> tls_cert;  // the client's own chain, for a daemon with --tls-client-ca
  std::optional<std::string> tls_key;
  std::optional<std::string> tls_server_name;  // in the daemon's certificate, if not the address's host
};

struct Connection;
class Session;

// One connection of its own, made on the first call. It ignores HTTP proxies and takes replies of any size.
// Copies share the connection, and any thread may use them.
class Client {
 public:
  // `address` is HOST:PORT or unix:PATH. `timeout` bounds each call, and each wait on a stream.
  // Throws std::runtime_error for a bad file.
  explicit Client(const std::string& address = kDefaultAddress,
                  std::chrono::milliseconds timeout = std::chrono::seconds(60), const Credentials& credentials = {});

  v1::DescribeResponse describe() const;
  // As in ReadMetricsResponse.
  std::map<std::string, double> metrics() const;
  std::vector<v1::Name> names() const;
  // Fences the name's earlier sessions. A lease of 0 never ends.
  Session open(const std::string& name, std::chrono::seconds lease = {}) const;

  // For gRPC's other services, such as health.
  std::shared_ptr<grpc::Channel> channel() const;

 private:
  std::shared_ptr<Connection> connection_;
};

// Pipelined steps, for one thread at a time. Destroying an unfinished stream cancels it.
class Stream {
 public:
  Stream(Stream&& other) noexcept;
  Stream& operator=(Stream&& other) noexcept;
  ~Stream();

  // Sets the step's handle and sends it; the step may be reused at once. Replies that arrive meanwhile are kept for
  // `receive`, so no depth deadlocks. If the stream has ended the step is dropped, and `receive` says why.
  void send(Step& step);
  // The reply to the oldest step that has had none. Throws if that step was refused, or lay behind a refusal.
  Reply receive();
  // Steps sent, less replies received.
  size_t in_flight() const;
  // Ends the stream once every step has run, and discards unread replies. Throws if a step was refused.
  void finish();

 private:
  friend class Session;
  class Call;

  Stream(std::shared_ptr<Connection> connection, uint64_t handle);

  std::unique_ptr<Call> call_;
};

// Pipelined steps through shared memory, for a daemon on this host that has --lane. For one thread at a time.
// Unlike a stream it outlasts a refusal: steps run again that are sent once `receive` has thrown it.
class Lane {
 public:
  Lane(Lane&& other) noexcept;
  Lane& operator=(Lane&& other) noexcept;
  ~Lane();

  // These are as Stream's. `send` throws Refused for a step that is too large for the lane.
  void send(Step& step);
  Reply receive();
  size_t in_flight() const;

  // The same with no copy of any tensor. The spans lie in the lane, and are empty for tensors that the step lacks.
  struct Inputs {
    std::span<std::byte> q, k, v;
  };
  struct Results {
    std::span<const std::byte> out, k_rd, v_rd, lse;
    uint32_t free_pages;
  };
  // Takes only the dtype and the shape of each of the step's tensors. Write their values to the spans, then `commit`.
  Inputs prepare(Step& step);
  void commit();
  // They last until the next call that sends, prepares or receives.
  Results receive_in_place();

 private:
  friend class Session;
  class Call;

  Lane(const Connection& connection, const std::string& path, uint64_t handle);

  std::unique_ptr<Call> call_;
};

// A name's handle. Any thread may use it. Destroying it closes nothing, since sequences outlive handles.
class Session {
 public:
  uint64_t handle() const { return opened_.handle(); }
  // The name was already known, so its sequences are still there.
  bool resumed() const { return opened_.resumed(); }

  // Sets the step's handle, and waits for its reply.
  Reply step(Step& step) const;
  // Null ends the reservation.
  void reserve(const Step* step) const;
  Stream stream() const;
  // `path` is the daemon's --lane. Throws Refused if it has no lane to spare.
  Lane lane(const std::string& path) const;

  void fork(uint64_t source, const std::vector<uint64_t>& targets, std::optional<uint32_t> length = {}) const;
  // These two return the number of free pages.
  uint32_t truncate(uint32_t layer, const std::vector<uint64_t>& sequences, const std::vector<uint32_t>& lengths) const;
  uint32_t release(const std::vector<uint64_t>& sequences) const;
  // Sets the request's handle.
  v1::ReadCacheResponse read(v1::ReadCacheRequest request) const;
  std::vector<v1::Sequence> list() const;
  void rename(const std::string& name, std::chrono::seconds lease = {}, uint64_t tag = 0) const;
  // Forgets the name, and releases all of its sequences.
  void close() const;

 private:
  friend class Client;

  Session(std::shared_ptr<Connection> connection, v1::OpenResponse opened);

  std::shared_ptr<Connection> connection_;
  v1::OpenResponse opened_;
};

}  // namespace attnd::client
