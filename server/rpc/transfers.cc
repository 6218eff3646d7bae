#include "attnd/server/rpc/transfers.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "attnd/server/base/every.h"

namespace attnd::server {
namespace {

using Clock = std::chrono::steady_clock;

// Well within what a gRPC client takes by default.
constexpr uint64_t kMostPieceBytes = 1 << 20;
constexpr uint64_t kPiecePrefixBytes = 16;

// The call has its status already.
struct TooSlow {};
struct NotCommitted {};

void log_done(const char* verb, const Contents& contents) {
  spdlog::info("{} {} names, {} sequences and {} published pages for a client, in {} bytes", verb, contents.names,
               contents.sequences, contents.published_pages, contents.bytes);
}

}  // namespace

// Has one of the slots, and times its client.
class Transfers::Transfer {
 public:
  Transfer(Transfers& all, Call& call) : all_(all), call_(call), allowance_(all.patience_) {
    watcher_ = every(5 * kCallerCheckInterval, [this] { cancel_if_late(); });
    const Clock::time_point end = Clock::now() + MemoryBudget::kLongestWait;
    do {
      all.admission_.require_serving();
      if (call.is_gone()) throw Abandoned();
      if (Clock::now() > end)
        throw Refused(refuse(Reason::kNoSlots, "{} saves and restores are in progress, which is the limit", kMost));
    } while (!all.slots_.try_acquire_for(kCallerCheckInterval));
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { all_.slots_.release(); }

  void write(const grpc::ByteBuffer& reply) {
    deadline_ = Clock::now() + allowance_;
    const bool is_written = call_.write(reply);
    count(reply.Length());
    if (!is_written) throw Abandoned();
  }

  // False at the stream's end.
  bool read(grpc::ByteBuffer& request) {
    deadline_ = Clock::now() + allowance_;
    const bool has_come = call_.read(request);
    count(request.Length());
    if (!has_come && call_.is_gone()) throw Abandoned();
    return has_come;
  }

 private:
  // Only the time that is spent waiting for the client counts against it.
  void count(uint64_t bytes) {
    const Clock::duration left = deadline_.exchange(Clock::time_point::max()) - Clock::now();
    if (is_cancelled_) throw TooSlow();
    const std::chrono::microseconds earned(bytes * 1'000'000 / kLeastBytesASecond);
    allowance_ = std::min<Clock::duration>(left + earned, all_.patience_);
  }

  void cancel_if_late() {
    if (Clock::now() <= deadline_.load() || is_cancelled_.exchange(true)) return;
    call_.cancel(grpc::DEADLINE_EXCEEDED, "the client fell --peer-timeout behind a rate of 1 MiB a second");
  }

  Transfers& all_;
  Call& call_;
  Clock::duration allowance_;
  std::atomic<Clock::time_point> deadline_ = Clock::time_point::max();
  std::atomic<bool> is_cancelled_ = false;
  std::jthread watcher_;
};

void Transfers::save(Call& call) try {
  v1::SaveRequest request;
  {
    grpc::ByteBuffer bytes = call.read_first();
    Arrival arrival(call, bytes.Length());
    admission_.parse(arrival, bytes, request);
  }
  const uint64_t most = std::min(kMostPieceBytes, admission_.description().limits.message_bytes - kPiecePrefixBytes);
  Transfer transfer(*this, call);
  const auto sink = [&](std::span<const std::byte> bytes) {
    for (size_t at = 0; at < bytes.size(); at += most)
      transfer.write(serialize_saved_bytes(bytes.subspan(at, std::min(most, bytes.size() - at))));
  };
  const auto only = request.handle() != 0 ? std::optional(Handle{request.handle()}) : std::nullopt;
  const Contents contents = accepted(admission_.engine().save(sink, only));
  log_done("saved", contents);
  v1::SaveResponse last;
  *last.mutable_contents() = to_reply(contents);
  call.write_last(serialize(last));
} catch (const TooSlow&) {
  admission_.metrics().count(Drop::kSlowTransfer);
}

void Transfers::restore(Call& call) try {
  std::optional<Arrival> arrival;
  v1::RestoreRequest request;
  std::span<const std::byte> unread;
  const auto parse = [&](grpc::ByteBuffer& bytes) {
    admission_.parse(arrival.emplace(call, bytes.Length()), bytes, request);
    admission_.require_fits("the request", arrival->bytes);
  };
  const auto take = [&](grpc::ByteBuffer& bytes) {
    parse(bytes);
    if (request.commit()) throw Refused(malformed("commit is set, but only the message after prepare may have it"));
    unread = std::as_bytes(std::span(request.data()));
  };
  grpc::ByteBuffer bytes = call.read_first();
  take(bytes);
  const auto into = request.handle() != 0 ? std::optional(Handle{request.handle()}) : std::nullopt;
  if (into) accepted(admission_.engine().release(*into, {}));  // a stale handle is refused before the file is read

  Transfer transfer(*this, call);
  const auto source = [&](std::span<std::byte> to) {
    while (unread.empty()) {
      arrival.reset();
      if (request.prepare() || !transfer.read(bytes)) return size_t{0};
      take(bytes);
      if (request.handle() != 0) throw Refused(malformed("handle is set, but only the first message may have it"));
    }
    const size_t count = std::min(to.size(), unread.size());
    std::ranges::copy(std::exchange(unread, unread.subspan(count)).first(count), to.begin());
    return count;
  };
  // This wait is for the slowest of the client's other daemons, so it lasts as long as the connection does.
  const auto confirm = [&] {
    if (!request.prepare()) return;
    arrival.reset();
    transfer.write(serialize(v1::RestoreResponse()));
    if (!call.read(bytes)) throw NotCommitted();
    parse(bytes);
    if (!request.commit() || request.handle() != 0 || !request.data().empty() || request.prepare())
      throw Refused(malformed("the message after prepare must have commit, and nothing else"));
  };
  const Contents contents = accepted(admission_.engine().restore(source, into, confirm));
  log_done("restored", contents);
  v1::RestoreResponse reply;
  *reply.mutable_contents() = to_reply(contents);
  call.write_last(serialize(reply));
} catch (const NotCommitted&) {
  spdlog::info("a client did not commit the restore that it had prepared");
} catch (const TooSlow&) {
  admission_.metrics().count(Drop::kSlowTransfer);
}

}  // namespace attnd::server
