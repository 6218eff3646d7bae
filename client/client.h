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
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "attnd/client/errors.h"
#include "attnd/client/layers.h"
#include "attnd/client/tensor.h"
#include "attnd/proto/attention.pb.h"

namespace grpc {
class Channel;
}

namespace attnd::client {

using Step = v1::AppendAttendRequest;
using Reply = v1::AppendAttendResponse;

inline constexpr const char* kDefaultAddress = "127.0.0.1:50051";

inline constexpr std::chrono::seconds kDefaultLease(300);

// Returns the new row, for its other fields. With no position, the row is `at_end`.
v1::Row& add_row(Step& step, uint64_t sequence, std::optional<uint32_t> position, uint32_t tokens = 1);

// What a daemon may ask for. Files are read once, and those of TLS are PEM.
struct Credentials {
  std::optional<std::string> token_file;
  bool tls = false;                     // which each of the rest implies
  std::optional<std::string> tls_ca;    // the certificates to trust; default: the system's
  std::optional<std::string> tls_cert;  // the client's own chain, for a daemon with --tls-client-ca
  std::optional<std::string> tls_key;
  std::optional<std::string> tls_server_name;  // in the daemon's certificate, if not the address's host
};

struct Call;
class CallQueue;
class Connection;
class Lane;
class LaneChannel;
class Session;
class Stream;

struct OpenOptions {
  // From Client::lane. The session's steps go through it, unless they are too large for it.
  std::shared_ptr<LaneChannel> lane;
  bool for_move = false;  // as in OpenRequest
};

// One connection of its own, made on the first call. It ignores HTTP proxies and takes replies of any size.
// Copies share the connection, and any thread may use them. In the child of a fork(), it and all that came from it
// refuse every call, and destroying them does nothing.
class Client {
 public:
  // `address` is HOST:PORT or unix:PATH. A call with no answer after `timeout` is lost. A session then tries to reach
  // the daemon for `reconnect_timeout`, and repeats it. Throws std::runtime_error for a bad file.
  explicit Client(const std::string& address = kDefaultAddress,
                  std::chrono::milliseconds timeout = std::chrono::seconds(60), const Credentials& credentials = {},
                  std::chrono::milliseconds reconnect_timeout = std::chrono::seconds(30));

  // The same daemon, on a connection of its own.
  Client another() const;
  const std::string& address() const;
  v1::DescribeResponse describe() const;
  // As in ReadMetricsResponse.
  std::map<std::string, double> metrics() const;
  std::vector<v1::Name> names() const;
  // A name's, without fencing its session.
  std::vector<v1::Sequence> sequences_of(const std::string& name) const;
  // Returns the number of pages that were published.
  uint64_t drop_prefixes() const;
  // Every name and prefix, to and from a file on this side, which replaces an older one only once it is whole. They are
  // not repeated if they are lost, and throw std::system_error for the file.
  v1::Contents save(const std::filesystem::path& path) const;
  v1::Contents restore(const std::filesystem::path& path) const;
  // `path` is the daemon's --lane. Throws Refused if it has no lane to spare, or is another daemon's.
  std::shared_ptr<LaneChannel> lane(const std::string& path) const;
  // Fences the name's earlier sessions. The new one renews its lease while it lives: kDefaultLease unless one is given.
  // A lease of 0 never ends.
  Session open(const std::string& name, std::optional<std::chrono::seconds> lease = std::nullopt,
               const OpenOptions& options = {}) const;

  // For gRPC's other services, such as health.
  std::shared_ptr<grpc::Channel> channel() const;
  // For attnd's own tests and benchmark, which send requests as they are.
  Connection& connection() const { return *connection_; }

 private:
  friend class Session;

  explicit Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  std::shared_ptr<Connection> connection_;
};

// A call that has its place in a session's order. It runs whether or not anyone waits. Any thread may use it.
class PendingCall {
 public:
  // True if `wait` would now return or throw at once.
  bool wait_for(std::chrono::nanoseconds limit) const;

 protected:
  PendingCall(std::shared_ptr<CallQueue> queue, std::shared_ptr<Call> call);
  google::protobuf::Message& wait_for_reply() const;

 private:
  friend class Session;

  std::shared_ptr<CallQueue> queue_;
  std::shared_ptr<Call> call_;
};

template <typename Response>
class Pending : public PendingCall {
 public:
  // The reply lasts as long as this object.
  Response& wait() const { return static_cast<Response&>(wait_for_reply()); }

 private:
  friend class Session;
  using PendingCall::PendingCall;
};

// A name's handle. Its calls take effect once each, in the order that they are made: it repeats those that are lost.
// Copies are the same session, and any thread may use them. Destroying the last closes nothing, but lets the lease run.
class Session {
 public:
  uint64_t handle() const;
  // The name was already known, so its sequences are still there.
  bool resumed() const;
  Client client() const;
  // As of when the name was opened.
  const v1::DescribeResponse& daemon() const;
  const Layers& layers() const;

  // Sets the step's handle, and waits for its reply.
  Reply step(Step& step) const;
  // The same with no copy of the step. It calls `meanwhile` before it waits; if that throws, the step still runs.
  Reply step(Step&& step, const std::function<void()>& meanwhile = {}) const;
  // The same without waiting. An `at_end` row is refused if it follows a failed append whose error was not yet thrown.
  Pending<Reply> submit(Step step) const;
  // Null ends the reservation.
  void reserve(const Step* step) const;

  // If the wait for it is interrupted, the fork is undone.
  void fork(uint64_t source, const std::vector<uint64_t>& targets, std::optional<uint32_t> length = {}) const;
  // Takes a sequence from another name of this daemon.
  void import(const Session& from, uint64_t sequence, const v1::Lineage& lineage) const;
  // These four return the number of free pages.
  uint32_t keep_paths(const std::vector<v1::KeptPath>& paths) const;
  uint32_t swap_out(const std::vector<uint64_t>& sequences) const;
  uint32_t truncate(uint32_t layer, const std::vector<uint64_t>& sequences, const std::vector<uint32_t>& lengths) const;
  uint32_t release(const std::vector<uint64_t>& sequences) const;
  // Releases them before any later call, without waiting. It never throws.
  void discard(const std::vector<uint64_t>& sequences) const;

  // `keys` has 32 bytes for each page. They return a number of tokens: those that are now published, and those of the
  // new sequence, which 0 means there is not. If the wait for the second is interrupted, it is undone.
  uint32_t publish(uint64_t sequence, std::string_view keys) const;
  uint32_t adopt(uint64_t sequence, std::string_view keys) const;
  // As Client's, after the calls that are queued. Of the names, only this one is saved, or added to.
  uint64_t drop_prefixes() const;
  v1::Contents save(const std::filesystem::path& path) const;
  // `confirm` is asked once the daemon has checked the file and kept room for it. If it says no, the result is empty.
  v1::Contents restore(const std::filesystem::path& path, const std::function<bool()>& confirm = {}) const;

  // These set the request's handle.
  v1::ReadCacheResponse read(v1::ReadCacheRequest request) const;
  Pending<v1::ReadCacheResponse> submit(v1::ReadCacheRequest request) const;
  // All of them, or those that are among `only`.
  std::vector<v1::Sequence> list(const std::vector<uint64_t>& only = {}) const;
  v1::DescribeResponse describe() const;
  // With no lease, it keeps the one that it has.
  void rename(const std::string& name, std::optional<std::chrono::seconds> lease = std::nullopt, uint64_t tag = 0,
              const std::optional<v1::Lineage>& lineage = std::nullopt) const;

  // These two end the session, unless they throw. The first forgets the name, and releases all of its sequences. The
  // second leaves them to the next session, with this lease, or else one that was given before, or else none.
  void close() const;
  void detach(std::optional<std::chrono::seconds> lease = std::nullopt) const;
  // Fails the calls that are queued. Each later one gets one attempt, of at most that long.
  void hurry(std::chrono::milliseconds timeout) const;
  // Ends the session without telling the daemon.
  void disconnect() const;

  // The same name and handle on a connection of its own, for reads that need no order with this session's calls.
  Session reader() const;
  // Steps that are sent once and have no order with this session's calls.
  Stream stream() const;
  Lane lane(const std::string& path) const;

 private:
  friend class Client;
  friend class Lane;
  struct State;

  explicit Session(std::shared_ptr<State> state) : state_(std::move(state)) {}
  Connection& connection() const;
  template <typename Response, typename Request>
  Pending<Response> queue(Request request, bool will_wait) const;
  template <typename Response, typename Request>
  Response call(Request request) const;
  template <typename Response, typename Request>
  Response start(Request request, const std::vector<uint64_t>& sequences) const;
  void release_later(const std::vector<uint64_t>& sequences, const std::shared_ptr<Call>& only_if) const;

  std::shared_ptr<State> state_;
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

  Stream(const Session& session, std::shared_ptr<Connection> connection);

  std::unique_ptr<Call> call_;
};

// Pipelined steps through shared memory, for a daemon on this host that has --lane. For one thread at a time.
// Unlike a stream it outlasts a refusal: steps run again that are sent once `receive` has thrown it.
class Lane {
 public:
  Lane(Lane&& other) noexcept = default;
  Lane& operator=(Lane&& other) noexcept = default;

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

  Lane(Session session, std::shared_ptr<LaneChannel> channel);
  LaneChannel& channel() const;

  Session session_;
  std::shared_ptr<LaneChannel> channel_;
};

}  // namespace attnd::client
