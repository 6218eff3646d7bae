// Moves a name to another daemon. The copy is made under a scratch name, and takes the real one only once it is whole.
#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <future>

#include "attnd/client/attnctl/progress.h"
#include "attnd/client/attnctl/scratch.h"

namespace attnd::attnctl {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t kChunksInFlight = 4;
constexpr size_t kBarWidth = 30;
constexpr uint64_t kOtherFieldsBytes = 256;

// Runs `calls`, which go to one daemon. If they fail, the error says to which, and gives the `outcome`.
auto at(const std::string& address, const std::string& outcome, auto calls) {
  try {
    return calls();
  } catch (const client::Refused& error) {
    throw MoveFailed(fmt::format("{} refused as {}. {}", address, error.what(), outcome), true);
  } catch (const client::OutcomeUnknown& error) {
    throw MoveFailed(fmt::format("no answer from {}: {}. {}", address, error.what(), outcome), false);
  }
}

std::optional<v1::Name> find_name(const client::Client& client, const std::string& name) {
  const std::vector<v1::Name> names = client.names();
  const auto found = std::ranges::find(names, name, [](const v1::Name& each) { return each.name(); });
  return found == names.end() ? std::nullopt : std::optional(*found);
}

std::string shape_of(const v1::Cache& cache) {
  return fmt::format("{} layers of {} K/V heads of {} in {}", cache.layers(), cache.kv_heads(), cache.head_dim(),
                     client::name_of(cache.dtype()));
}

// What else the shards of a group must have in common.
std::string layout_of(const v1::DescribeResponse& daemon) {
  return fmt::format("pages of {}, {} scheduler pages and --batch-invariant {}", daemon.cache().page_size(),
                     daemon.cache().scheduler_pages(), daemon.batch_invariant() ? "on" : "off");
}

void check_none_in_scheduler_pages(uint64_t count) {
  if (count == 0) return;
  throw BadUsage(fmt::format("{} of the name's sequences are in the scheduler's pages, which cannot be moved", count));
}

// What can be known before the scheduler is fenced.
void check_can_move(const v1::Name& name, const v1::DescribeResponse& from, const v1::DescribeResponse& to,
                    const std::vector<v1::Name>& names_there) {
  if (from.instance() == to.instance()) throw BadUsage("--to is the daemon that has the name already");
  if (shape_of(from.cache()) != shape_of(to.cache())) {
    throw BadUsage(fmt::format("the cache has {}, but --to has {}", shape_of(from.cache()), shape_of(to.cache())));
  }
  if (name.tag() != 0 && layout_of(from) != layout_of(to)) {
    throw BadUsage(fmt::format("the name is a shard, and needs {}, but --to has {}", layout_of(from), layout_of(to)));
  }
  uint64_t sequences = name.sequences();
  for (const v1::Name& other : names_there) {
    if (other.name() == name.name() && other.sequences() > 0)
      throw BadUsage("--to has sequences under that name already");
    if (other.name() != name.name() && name.tag() != 0 && other.tag() == name.tag()) {
      throw BadUsage("--to has another shard of the same group");
    }
    sequences += other.sequences();
  }
  if (sequences > to.limits().sequences()) {
    throw BadUsage(fmt::format("--to would have {} sequences, but allows {}", sequences, to.limits().sequences()));
  }
  check_none_in_scheduler_pages(name.scheduler_sequences());
  const uint64_t sure_tokens =
      (name.pages() - std::min<uint64_t>(name.pages(), name.sequences())) * from.cache().page_size();
  const uint64_t least_pages =
      from.cache().page_size() == to.cache().page_size() ? name.pages() : sure_tokens / to.cache().page_size();
  if (least_pages > to.cache().free_pages()) {
    throw BadUsage(fmt::format("the name needs {} pages, but --to has {} free", least_pages, to.cache().free_pages()));
  }
}

// Copies sequences in chunks, several at a time. 16 bits hold every value of a cache exactly, FP8's at a scale of 1.
class Copier {
 public:
  Copier(const Daemon& from, const client::Session& source, const v1::Limits& source_limits, const Scratch& target,
         const MoveOptions& options)
      : from_(from.address), to_(options.to), source_(source), target_(target) {
    const v1::Limits& limits = target.description().limits();
    const uint64_t message_bytes = std::min(source_limits.message_bytes(), limits.message_bytes());
    const uint64_t bytes = std::min(uint64_t{options.chunk_mib} << 20, message_bytes - kOtherFieldsBytes);
    chunk_tokens_ = std::clamp<uint64_t>(bytes / (2 * token_values()), 1, limits.tokens());
  }

  // Returns the bytes that the sequences have in the cache.
  uint64_t copy(const std::vector<v1::Sequence>& sequences) {
    for (const v1::Sequence& sequence : sequences) {
      for (const uint32_t length : sequence.lengths()) all_tokens_ += length;
    }
    for (const v1::Sequence& sequence : sequences) {
      if (sequence.pages() == 0) create_empty(sequence.id());
      for (int layer = 0; layer < sequence.lengths_size(); ++layer) copy_layer(sequence, layer);
    }
    while (!reads_.empty()) write_oldest();
    at(to_, kUnmoved, [&] { stream_.finish(); });
    return all_tokens_ * token_values() * client::size_of(target_.cache().dtype());
  }

  static inline const std::string kUnmoved = "Nothing was moved";

 private:
  uint64_t token_values() const { return uint64_t{2} * target_.cache().kv_heads() * target_.cache().head_dim(); }

  client::Step new_append(uint64_t sequence, uint32_t layer, uint32_t position, uint32_t tokens) const {
    client::Step step = target_.new_step(layer);
    step.set_skip_read_back(true);
    client::add_row(step, sequence, position, tokens);
    return step;
  }

  void create_empty(uint64_t sequence) {
    client::Step step = new_append(sequence, 0, 0, 1);
    const std::vector<float> zeros(token_values() / 2);
    *step.mutable_k() =
        client::encode(zeros, {1, target_.cache().kv_heads(), target_.cache().head_dim()}, v1::DTYPE_BF16);
    *step.mutable_v() = step.k();
    at(to_, kUnmoved, [&] {
      target_.session().step(step);
      target_.session().truncate(0, {sequence}, {0});
    });
  }

  void copy_layer(const v1::Sequence& sequence, int layer) {
    for (uint32_t position = 0; position < sequence.lengths(layer); position += chunk_tokens_) {
      const uint32_t tokens = std::min(chunk_tokens_, sequence.lengths(layer) - position);
      reads_.push_back(
          std::async(std::launch::async, &Copier::read, this, new_append(sequence.id(), layer, position, tokens)));
      if (reads_.size() == kChunksInFlight) write_oldest();
    }
  }

  // Fills the step from the source.
  client::Step read(client::Step step) const {
    v1::ReadCacheRequest request;
    request.set_sequence(step.rows(0).sequence());
    request.set_layer(step.layer());
    request.set_position(step.rows(0).position());
    request.set_tokens(step.rows(0).tokens());
    request.set_output_dtype(target_.cache().dtype() == v1::DTYPE_F16 ? v1::DTYPE_F16 : v1::DTYPE_BF16);
    if (step.has_cache_scales()) *request.mutable_cache_scales() = step.cache_scales();
    v1::ReadCacheResponse held = at(from_, kUnmoved, [&] { return source_.read(request); });
    *step.mutable_k() = std::move(*held.mutable_k());
    *step.mutable_v() = std::move(*held.mutable_v());
    return step;
  }

  void write_oldest() {
    throw_if_interrupted();
    client::Step step = reads_.front().get();
    reads_.pop_front();
    at(to_, kUnmoved, [&] {
      stream_.send(step);
      if (stream_.in_flight() == kChunksInFlight) stream_.receive();
    });
    sent_tokens_ += step.rows(0).tokens();
    progress_.show(fmt::format("[{:<{}}] {}%", std::string(kBarWidth * sent_tokens_ / all_tokens_, '#'), kBarWidth,
                               100 * sent_tokens_ / all_tokens_),
                   /*is_last=*/sent_tokens_ == all_tokens_);
  }

  const std::string from_;
  const std::string to_;
  const client::Session& source_;
  const Scratch& target_;
  uint32_t chunk_tokens_;
  uint64_t all_tokens_ = 0;  // of each layer
  uint64_t sent_tokens_ = 0;
  ProgressLine progress_;
  client::Stream stream_ = target_.session().stream();
  std::deque<std::future<client::Step>> reads_;
};

}  // namespace

Report move(const Daemon& daemon, const MoveOptions& options) {
  if (options.to.empty()) throw BadUsage("--to is empty, but must be HOST:PORT or unix:PATH");
  Daemon to = daemon;
  to.address = options.to;
  if (options.to_tls_server_name) to.credentials.tls_server_name = options.to_tls_server_name;
  const auto at_source = [&](auto calls) { return at(daemon.address, Copier::kUnmoved, calls); };
  const auto at_target = [&](auto calls) { return at(to.address, Copier::kUnmoved, calls); };

  const client::Client client = daemon.connect();
  const v1::DescribeResponse description = client.describe();
  const std::optional<v1::Name> name = find_name(client, options.name);
  if (!name) throw BadUsage(fmt::format("{} has no such name; attnctl names lists them", daemon.address));
  Scratch target = at_target([&] { return Scratch(to); });
  check_can_move(*name, description, target.description(), at_target([&] { return to.connect().names(); }));

  // A lease must outlast any one wait of ours, and give the scheduler time to follow.
  const auto least_lease = 60s + std::chrono::ceil<std::chrono::seconds>(daemon.timeout);
  const auto lease =
      name->lease_seconds() == 0 ? 0s : std::max(std::chrono::seconds(name->lease_seconds()), least_lease);
  const Clock::time_point start = Clock::now();
  const client::Session source = at_source([&] { return client.open(options.name, lease); });
  if (!source.resumed()) {
    source.close();
    throw BadUsage("the name was closed meanwhile");
  }
  const std::vector<v1::Sequence> sequences = at_source([&] { return source.list(); });
  check_none_in_scheduler_pages(std::ranges::count(sequences, 0, &v1::Sequence::lengths_size));  // made meanwhile
  const uint64_t bytes = Copier(daemon, source, description.limits(), target, options).copy(sequences);

  throw_if_interrupted();
  at_source([&] { return source.release({}); });  // refused if the scheduler has taken its name back
  at(to.address, "The source still has the name", [&] { target.publish(options.name, lease, name->tag()); });
  at(daemon.address, fmt::format("The copy is whole at {}, but the source may have the name too", to.address),
     [&] { source.close(); });
  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  return {{"sequences", sequences.size()},
          {"bytes", bytes},
          {"seconds", seconds},
          {"gb_per_second", static_cast<double>(bytes) / seconds / 1e9}};
}

}  // namespace attnd::attnctl
