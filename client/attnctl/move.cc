// Moves a name to another daemon. The copy takes the name only once it is whole, and the source is closed after that.
// A move that ends in between leaves the name on both, and their lineages tell the next one which to keep.
#include <fmt/core.h>

#include <algorithm>

#include "attnd/client/attnctl/commands.h"
#include "attnd/client/attnctl/progress.h"
#include "attnd/client/copy.h"
#include "attnd/client/waiting.h"

namespace attnd::attnctl {
namespace {

using namespace std::chrono_literals;

constexpr size_t kBarWidth = 30;
constexpr std::chrono::milliseconds kReconnectTimeout = 3s;
constexpr auto kHandBackTimeout = 2s;

void check_shapes(const v1::DescribeResponse& from, const v1::DescribeResponse& to) {
  const auto shape_of = [](const v1::Cache& cache) {
    return fmt::format("{} layers of {} K/V heads of {} in {}", cache.layers(), cache.kv_heads(), cache.head_dim(),
                       client::name_of(cache.dtype()));
  };
  if (shape_of(from.cache()) != shape_of(to.cache())) {
    throw BadUsage(fmt::format("the cache has {}, but --to has {}", shape_of(from.cache()), shape_of(to.cache())));
  }
  const client::Layers ours(from);
  const client::Layers theirs(to);
  for (uint32_t layer = 0; layer < ours.size(); ++layer) {
    if (text_of(ours[layer]) != text_of(theirs[layer])) {
      throw BadUsage(
          fmt::format("layer {} has {}, but on --to {}", layer, text_of(ours[layer]), text_of(theirs[layer])));
    }
    if (client::frees_pages(ours[layer]) && to.cache().page_size() > from.cache().page_size()) {
      throw BadUsage(fmt::format("layer {} has a window, so --to needs pages of at most {} tokens, but has {}", layer,
                                 from.cache().page_size(), to.cache().page_size()));
    }
  }
}

// What else the shards of a group must have in common.
std::string layout_of(const v1::DescribeResponse& daemon) {
  return fmt::format("pages of {}, {} scheduler pages and --batch-invariant {}", daemon.cache().page_size(),
                     daemon.cache().scheduler_pages(), daemon.batch_invariant() ? "on" : "off");
}

void check_fits(const v1::Name& name, const v1::DescribeResponse& from, const client::Client& target) {
  const v1::DescribeResponse to = target.describe();
  if (from.instance() == to.instance()) throw BadUsage("--to is the daemon that has the name already");
  check_shapes(from, to);
  if (name.tag() == 0) return;
  if (layout_of(from) != layout_of(to)) {
    throw BadUsage(fmt::format("the name is a shard, and needs {}, but --to has {}", layout_of(from), layout_of(to)));
  }
  for (const v1::Name& other : target.names()) {
    if (other.name() != name.name() && other.tag() == name.tag())
      throw BadUsage("--to has another shard of the same group");
  }
}

// With several groups this is a least bound, and a copy that does not fit is refused when it gets there.
void check_room(const std::vector<v1::Sequence>& sequences, const client::Client& target) {
  const v1::DescribeResponse to = target.describe();
  const uint64_t page_size = to.cache().page_size();
  for (const v1::Sequence& sequence : sequences) {
    if (sequence.lengths().empty()) {
      throw BadUsage(fmt::format("sequence {} is in the scheduler's pages, which cannot be moved", sequence.id()));
    }
    if (const uint32_t length = std::ranges::max(sequence.lengths()); length > to.limits().context()) {
      throw BadUsage(
          fmt::format("sequence {} has {} tokens, but --to allows {}", sequence.id(), length, to.limits().context()));
    }
  }
  uint64_t entries = 0;
  const client::Layers layers(to);
  for (const v1::LayerGroup& group : layers.groups()) {
    uint64_t pages = 0;
    uint64_t passing = 0;  // a sequence that is swapped out, or empty, takes pages for a moment
    for (const v1::Sequence& sequence : sequences) {
      const uint64_t end = (std::ranges::max(sequence.lengths()) + page_size - 1) / page_size;
      const uint64_t first = sequence.firsts().empty() ? 0 : sequence.firsts(static_cast<int>(group.layers(0)));
      const uint64_t held = end - first / page_size;
      entries += end;
      if (!sequence.swapped() || to.host_cache_bytes() == 0) pages += held;
      passing = std::max({passing, held, uint64_t{1}});
    }
    if (std::max(pages, passing) > group.free_pages()) {
      throw BadUsage(
          fmt::format("the name needs {} pages, but --to has {} free", std::max(pages, passing), group.free_pages()));
    }
  }
  const std::map<std::string, double> in_use = target.metrics();
  const auto check_slots = [&](const char* what, const char* metric, uint64_t more, uint64_t limit) {
    const uint64_t all = static_cast<uint64_t>(in_use.at(metric)) + more;
    if (all > limit) throw BadUsage(fmt::format("--to would have {} {}, but allows {}", all, what, limit));
  };
  check_slots("sequences", "attnd_sequences", sequences.size(), to.limits().sequences());
  check_slots("table entries", "attnd_table_entries", entries, to.limits().table_entries());
}

class Move {
 public:
  Move(const Daemon& from, const Daemon& to, const MoveOptions& options)
      : name_(options.name),
        chunk_bytes_(uint64_t{options.chunk_mib} << 20),
        // A lease must give the scheduler time to follow.
        least_lease_(60s + std::chrono::ceil<std::chrono::seconds>(from.timeout)),
        source_(from.connect(std::min(from.timeout, kReconnectTimeout))),
        target_(to.connect(std::min(to.timeout, kReconnectTimeout))) {}

  void run() try {
    const std::optional<v1::Name> original = find_name(source_, name_);
    const std::optional<v1::Name> there = find_name(target_, name_);
    if (!original) {
      if (there && there->lineage().has_copied_at()) return;
      throw BadUsage(fmt::format("{} has no such name; attnctl names lists them", source_.address()));
    }
    lease_ = original->lease_seconds() == 0
                 ? 0s
                 : std::max<std::chrono::seconds>(1s * original->lease_seconds(), least_lease_);
    check_fits(*original, source_.describe(), target_);
    if (there && client::is_superseded(original->lineage(), there->lineage())) {
      whereabouts_ = kInBoth;
      if (close_if_superseded(source_, there->lineage())) return;
      throw BadUsage("the name has changed on the source meanwhile: run the command again");
    }
    if (there && there->sequences() > 0 &&
        !(client::is_superseded(there->lineage(), original->lineage()) &&
          close_if_superseded(target_, original->lineage()))) {
      throw BadUsage("--to has other sequences under that name already");
    }
    copy_and_switch();
  } catch (const client::Refused& error) {
    throw MoveFailed(fmt::format("{} refused as {}. {}", error.address(), error.what(), whereabouts_), true);
  } catch (const client::OutcomeUnknown& error) {
    throw MoveFailed(fmt::format("no answer from {}: {}. {}", error.address(), error.what(), whereabouts_), false);
  }

  uint64_t sequences() const { return sequences_; }
  uint64_t bytes() const { return bytes_; }

 private:
  static constexpr const char* kInBoth = "The name may be on both daemons: the same command finishes the move";

  client::Session fence(const client::Client& daemon) const { return daemon.open(name_, lease_, {.for_move = true}); }

  // The name is looked at again once nobody else can change it.
  bool close_if_superseded(const client::Client& daemon, const v1::Lineage& by) const {
    const client::Session session = fence(daemon);
    const std::optional<v1::Name> name = find_name(daemon, name_);
    if (session.resumed() && name && !client::is_superseded(name->lineage(), by)) {
      hand_back(session);
      return false;
    }
    session.close();
    return true;
  }

  void copy_and_switch() {
    client::Copy copy({target_}, name_, chunk_bytes_);
    if (copy.chunk_tokens(source_.describe().limits()) == 0)
      throw BadUsage("a token is larger than --max-message-bytes allows");
    check_room(source_.sequences_of(name_), target_);

    const client::Session source = fence(source_);
    try {
      fill(copy, source);
    } catch (...) {
      hand_back(source);
      throw;
    }
    source.close();
  }

  void fill(client::Copy& copy, const client::Session& source) {
    const std::optional<v1::Name> name = find_name(source_, name_);
    if (!source.resumed() || !name) {
      source.close();
      throw BadUsage("the name was closed meanwhile");
    }
    const std::vector<v1::Sequence> sequences = source.list();
    check_room(sequences, target_);  // they may have grown before the fence

    ProgressLine line;
    const auto show = [&](uint64_t copied, uint64_t all) {
      line.show(fmt::format("[{:<{}}] {}%", std::string(kBarWidth * copied / all, '#'), kBarWidth, 100 * copied / all),
                /*is_last=*/copied == all);
    };
    {
      const client::Interruptible by_signals(throw_if_interrupted);
      copy.catch_up({source}, sequences, /*in_use=*/false, show);
    }
    bytes_ = copy.bytes();
    sequences_ = sequences.size();
    throw_if_interrupted();
    source.release({});  // refused if the scheduler has taken its name back

    whereabouts_ = kInBoth;
    copy.publish(name_, lease_, name->tag(), client::copy_of(name->lineage()));
  }

  // Lets the source's lease run again, if it can be reached.
  void hand_back(const client::Session& source) const try {
    source.hurry(kHandBackTimeout);
    source.detach(lease_);
  } catch (const client::CallError&) {  // NOLINT(bugprone-empty-catch): the first error is the one to report
  }

  const std::string name_;
  const uint64_t chunk_bytes_;
  const std::chrono::seconds least_lease_;
  const client::Client source_;
  const client::Client target_;
  std::chrono::seconds lease_{};
  const char* whereabouts_ = "Nothing was moved";
  uint64_t sequences_ = 0;
  uint64_t bytes_ = 0;
};

}  // namespace

Report move(const Daemon& daemon, const MoveOptions& options) {
  if (options.to.empty()) throw BadUsage("--to is empty, but must be HOST:PORT or unix:PATH");
  Daemon to = daemon;
  to.address = options.to;
  if (options.to_tls_server_name) to.credentials.tls_server_name = options.to_tls_server_name;

  const client::Clock::time_point start = client::Clock::now();
  Move move(daemon, to, options);
  move.run();
  const double seconds = std::chrono::duration<double>(client::Clock::now() - start).count();
  return {{"sequences", move.sequences()},
          {"bytes", move.bytes()},
          {"seconds", seconds},
          {"gb_per_second", static_cast<double>(move.bytes()) / seconds / 1e9}};
}

}  // namespace attnd::attnctl
