#include "attnd/client/copy.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <thread>

#include "attnd/client/waiting.h"

namespace attnd::client {
namespace {

constexpr std::chrono::seconds kStagingLease(60);
constexpr std::chrono::seconds kCleanUpTimeout(2);
constexpr size_t kReaders = 4;
// For a daemon that is too busy, without a chunk copied in between.
constexpr int kCopyAttempts = 20;
constexpr std::chrono::milliseconds kPause(50);
constexpr size_t kWritesInFlight = 4;
constexpr uint64_t kOtherFieldsBytes = 256;
// 16 bits hold every stored value exactly, FP8's too.
constexpr uint64_t kValueBytes = 2;

const v1::Cache& cache_of(const Session& session) { return session.daemon().cache(); }

v1::DType wire_dtype(const v1::Cache& cache) { return cache.dtype() == v1::DTYPE_F16 ? v1::DTYPE_F16 : v1::DTYPE_BF16; }

// A step that appends to one sequence. Its tensors have their shapes, and no data.
Step outline(const v1::Cache& cache, uint64_t sequence, uint32_t layer, uint32_t tokens) {
  Step step;
  step.set_layer(layer);
  step.set_skip_read_back(true);
  add_row(step, sequence, std::nullopt, tokens);  // with no position, chunks need not wait for each other
  step.mutable_k()->set_dtype(wire_dtype(cache));
  for (const uint32_t size : {tokens, cache.kv_heads(), cache.head_dim()}) step.mutable_k()->add_shape(size);
  *step.mutable_v() = step.k();
  return step;
}

// Fills a target's tensor, whose heads start at `first`, from the sources' tensors, which have all heads between them.
void gather(v1::Tensor& to, uint32_t first, const std::vector<v1::Tensor*>& from) {
  const uint32_t heads = to.shape(1);
  const uint64_t head_bytes = to.shape(2) * kValueBytes;
  uint32_t next = 0;
  for (v1::Tensor* piece : from) {
    const uint32_t start = std::exchange(next, next + piece->shape(1));
    if (start == first && next == first + heads) return to.mutable_data()->swap(*piece->mutable_data());
    const uint32_t begin = std::max(start, first);
    const uint32_t end = std::min(next, first + heads);
    if (begin >= end) continue;
    to.mutable_data()->resize(uint64_t{to.shape(0)} * heads * head_bytes);
    for (uint64_t token = 0; token < to.shape(0); ++token) {
      std::memcpy(to.mutable_data()->data() + (token * heads + begin - first) * head_bytes,
                  piece->data().data() + (token * piece->shape(1) + begin - start) * head_bytes,
                  (end - begin) * head_bytes);
    }
  }
}

}  // namespace

v1::Lineage copy_of(const v1::Lineage& original) {
  v1::Lineage copy = original;
  copy.set_copied_at(original.changes());
  return copy;
}

bool is_superseded(const v1::Lineage& one, const v1::Lineage& other) {
  return one.id() == other.id() && one.changes() <= std::max(one.copied_at(), other.copied_at());
}

std::string staging_name(const std::string& name) {
  return "attnd-move-" + std::to_string(std::hash<std::string>()(name));
}

struct Copy::Chunk {
  const v1::Sequence& sequence;
  uint32_t layer;
  uint32_t position;
  uint32_t tokens;
  std::vector<Pending<v1::ReadCacheResponse>> reads;  // one from each source

  void add_scales(auto& request) const {
    if (sequence.scales().empty()) return;
    *request.mutable_cache_scales() = sequence.scales(static_cast<int>(layer));
    request.mutable_cache_scales()->set_as_stored(true);
  }
};

Copy::Copy(const std::vector<Client>& targets, const std::string& name, uint64_t chunk_bytes)
    : chunk_bytes_(chunk_bytes), readers_in_use_(kReaders) {
  for (const Client& target : targets) {
    // A connection of its own keeps the copy from holding up the caller's steps.
    const Session& staged = staged_.emplace_back(target.another().open(staging_name(name), kStagingLease));
    if (!staged.resumed()) continue;
    std::vector<uint64_t> left;
    for (const v1::Sequence& sequence : staged.list()) left.push_back(sequence.id());
    staged.release(left);
  }
}

Copy::~Copy() {
  const Interruptible never([] {});
  for (const Session& staged : staged_) {
    try {
      staged.hurry(kCleanUpTimeout);
      staged.close();
    } catch (const CallError&) {  // NOLINT(bugprone-empty-catch)
    }
  }
  for (const std::vector<Session>& readers : readers_) std::ranges::for_each(readers, &Session::disconnect);
}

uint32_t Copy::chunk_tokens(const v1::Limits& source_limits) const {
  uint64_t token_bytes = 0;
  uint64_t message_bytes = source_limits.message_bytes();
  uint64_t tokens = UINT32_MAX;
  for (const Session& staged : staged_) {
    token_bytes += 2 * kValueBytes * cache_of(staged).kv_heads() * cache_of(staged).head_dim();
    message_bytes = std::min(message_bytes, staged.daemon().limits().message_bytes());
    tokens = std::min<uint64_t>(tokens, staged.daemon().limits().tokens());
  }
  return std::min(
      {tokens, std::max<uint64_t>(chunk_bytes_ / token_bytes, 1), (message_bytes - kOtherFieldsBytes) / token_bytes});
}

void Copy::rewind(uint64_t sequence, uint32_t layer, uint32_t position) {
  const auto found = copied_.find(sequence);
  if (found != copied_.end()) found->second.at(layer) = std::min(found->second.at(layer), position);
}

uint64_t Copy::catch_up(const std::vector<Session>& sources, const std::vector<v1::Sequence>& sequences, bool in_use,
                        const Progress& progress) {
  uint32_t most = UINT32_MAX;
  readers_.resize(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    while (readers_[i].size() < kReaders) readers_[i].push_back(sources[i].reader());
    most = std::clamp(chunk_tokens(sources[i].daemon().limits()), 1U, most);
  }

  drop_invalid();
  for (int attempt = 1;; ++attempt) {
    const auto before = copied_;
    try {
      return copy_missing(sequences, most, in_use, progress);
    } catch (const Refused& refused) {
      if (refused.reason() != Reason::kNoSlots || attempt == kCopyAttempts) throw;
    }
    readers_in_use_ = 1;
    settle_writes();
    drop_invalid();
    const auto has_moved = [&](const auto& now) {
      return before.contains(now.first) && before.at(now.first) != now.second;
    };
    if (std::ranges::any_of(copied_, has_moved)) attempt = 0;
    std::this_thread::sleep_for(kPause);
  }
}

void Copy::settle_writes() {
  while (!writes_.empty()) {
    try {
      finish_writes(0);
    } catch (const Refused&) {  // NOLINT(bugprone-empty-catch): the next attempt sees what has landed
    }
  }
}

uint64_t Copy::copy_missing(const std::vector<v1::Sequence>& sequences, uint32_t chunk_tokens, bool in_use,
                            const Progress& progress) {
  std::vector<Chunk> chunks;
  uint64_t all_tokens = 0;
  for (const v1::Sequence& sequence : sequences) {
    std::vector<uint32_t>& copied = copied_[sequence.id()];
    copied.resize(sequence.lengths_size());
    if (sequence.pages() == 0 && !in_use) start_empty(sequence);
    for (int layer = 0; layer < sequence.lengths_size(); ++layer) {
      for (uint32_t at = copied[layer]; at < sequence.lengths(layer); at += chunks.back().tokens) {
        chunks.push_back(
            {sequence, static_cast<uint32_t>(layer), at, std::min(chunk_tokens, sequence.lengths(layer) - at)});
        all_tokens += chunks.back().tokens;
      }
    }
  }

  uint64_t copied_tokens = 0;
  for (size_t next = 0, next_read = 0; next < chunks.size(); ++next) {
    Interruptible::check();
    for (; next_read < std::min(next + readers_in_use_, chunks.size()); ++next_read) {
      read(chunks[next_read], next_read % readers_in_use_);
    }
    const Chunk chunk = std::move(chunks[next]);
    uint32_t& copied = copied_[chunk.sequence.id()][chunk.layer];
    if (copied != chunk.position || !has_arrived(chunk, in_use)) continue;
    write(chunk);
    copied += chunk.tokens;
    finish_writes(kWritesInFlight * staged_.size());
    if (progress) progress(copied_tokens += chunk.tokens, all_tokens);
  }
  finish_writes(0);
  return all_tokens;
}

void Copy::finish_writes(size_t left) {
  while (writes_.size() > left) {
    const Pending<Reply> oldest = writes_.front();
    writes_.pop_front();
    oldest.wait();  // once it has thrown, no chunk may be written until `drop_invalid`
  }
}

// From the first attempt on, the session may be the name's, which must not be closed.
void Copy::publish(const std::string& name, std::chrono::seconds lease, uint64_t tag, const v1::Lineage& lineage) {
  const Session staged = std::exchange(staged_, {}).at(0);
  try {
    staged.rename(name, lease, tag, lineage);
  } catch (const Refused&) {
    staged_ = {staged};
    throw;
  }
  staged.disconnect();
}

void Copy::publish(size_t target, const Session& to, const v1::Sequence& original) const {
  to.import(staged_.at(target), original.id(), copy_of(original.lineage()));
}

// Only an append starts a sequence, so it gets a token, and loses it again.
void Copy::start_empty(const v1::Sequence& sequence) {
  for (const Session& staged : staged_) {
    const v1::Cache& cache = cache_of(staged);
    Step step = outline(cache, sequence.id(), 0, 1);
    step.mutable_k()->mutable_data()->resize(kValueBytes * cache.kv_heads() * cache.head_dim());
    *step.mutable_v() = step.k();
    Chunk{sequence}.add_scales(step);
    staged.step(step);
    staged.truncate(0, {sequence.id()}, {0});
  }
}

// Leaves every target with just the tokens that all of them have, and the source has still.
void Copy::drop_invalid() {
  if (copied_.empty()) return;
  std::vector<std::map<uint64_t, v1::Sequence>> held(staged_.size());
  for (size_t i = 0; i < staged_.size(); ++i) {
    for (const v1::Sequence& sequence : staged_[i].list()) held[i][sequence.id()] = sequence;
  }
  for (auto& [id, copied] : copied_) {
    for (uint32_t layer = 0; layer < copied.size(); ++layer) {
      const auto length = [&, id = id](size_t i) {
        return held[i].contains(id) ? held[i][id].lengths(static_cast<int>(layer)) : 0;
      };
      for (size_t i = 0; i < staged_.size(); ++i) copied[layer] = std::min(copied[layer], length(i));
      for (size_t i = 0; i < staged_.size(); ++i) {
        if (length(i) > copied[layer]) staged_[i].truncate(layer, {id}, {copied[layer]});
      }
    }
  }
}

void Copy::read(Chunk& chunk, size_t reader) {
  v1::ReadCacheRequest request;
  request.set_sequence(chunk.sequence.id());
  request.set_layer(chunk.layer);
  request.set_position(chunk.position);
  request.set_tokens(chunk.tokens);
  request.set_output_dtype(wire_dtype(cache_of(staged_.front())));
  chunk.add_scales(request);
  for (const std::vector<Session>& readers : readers_) chunk.reads.push_back(readers[reader].submit(request));
}

// A sequence in use may have been rewound, written again with other scales, or released.
bool Copy::has_arrived(const Chunk& chunk, bool in_use) try {
  for (const Pending<v1::ReadCacheResponse>& read : chunk.reads) read.wait();
  return true;
} catch (const Refused& refused) {
  constexpr Reason kPassing[] = {Reason::kBadPosition, Reason::kMalformed, Reason::kNoSequence};
  if (!in_use || std::ranges::count(kPassing, refused.reason()) == 0) throw;
  return false;
}

void Copy::write(const Chunk& chunk) {
  std::vector<v1::Tensor*> keys;
  std::vector<v1::Tensor*> values;
  for (const Pending<v1::ReadCacheResponse>& read : chunk.reads) {
    keys.push_back(read.wait().mutable_k());
    values.push_back(read.wait().mutable_v());
  }
  uint32_t first_head = 0;
  for (const Session& staged : staged_) {
    Step step = outline(cache_of(staged), chunk.sequence.id(), chunk.layer, chunk.tokens);
    chunk.add_scales(step);
    gather(*step.mutable_k(), first_head, keys);
    gather(*step.mutable_v(), first_head, values);
    first_head += cache_of(staged).kv_heads();
    writes_.push_back(staged.submit(std::move(step)));
  }
}

}  // namespace attnd::client
