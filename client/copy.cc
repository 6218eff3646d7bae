#include "attnd/client/copy.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <thread>

#include "attnd/client/copy_plan.h"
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

// A step that appends the piece. Its tensors have their shapes, and no data.
Step outline(const Session& target, uint64_t sequence, const Piece& piece) {
  const v1::LayerGroup& shape = target.layers()[piece.layer];
  Step step;
  step.set_layer(piece.layer);
  step.set_skip_read_back(true);
  // With no position, pieces need not wait for each other. But they would not notice that a skip had failed.
  const auto position = frees_pages(shape) ? std::optional(piece.position) : std::nullopt;
  add_row(step, sequence, position, piece.tokens).set_skips(piece.skips);
  const auto describe = [&](v1::Tensor& tensor, uint32_t dim) {
    tensor.set_dtype(wire_dtype(cache_of(target)));
    for (const uint32_t size : {piece.tokens, shape.kv_heads(), dim}) tensor.add_shape(size);
  };
  describe(*step.mutable_k(), shape.head_dim());
  if (!shape.latent()) describe(*step.mutable_v(), shape.v_dim());
  return step;
}

// Where there is no room on the host, it stays in the pool.
void try_swap_out(const std::vector<Session>& shards, uint64_t sequence) {
  for (const Session& shard : shards) {
    try {
      shard.swap_out({sequence});
    } catch (const Refused& refused) {
      if (refused.reason() != Reason::kNoPages) throw;
    }
  }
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

struct Copy::Chunk : Piece {
  const v1::Sequence& sequence;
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
    token_bytes += kValueBytes * token_elements(std::ranges::max(staged.layers().groups(), {}, token_elements));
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
  check_alike(sources, staged_);
  uint32_t most = UINT32_MAX;
  readers_.resize(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    while (readers_[i].size() < kReaders) readers_[i].push_back(sources[i].reader());
    most = std::clamp(chunk_tokens(sources[i].daemon().limits()), 1U, most);
  }

  drop_invalid();
  uint64_t furthest = copied_tokens();
  for (int attempt = 1;; ++attempt) {
    try {
      return copy_missing(sources, sequences, most, in_use, progress);
    } catch (const Refused& refused) {
      if (refused.reason() != Reason::kNoSlots || attempt == kCopyAttempts) throw;
    }
    readers_in_use_ = 1;
    settle_writes();
    drop_invalid();
    if (copied_tokens() > furthest) attempt = 0;
    furthest = std::max(furthest, copied_tokens());
    std::this_thread::sleep_for(kPause);
  }
}

uint64_t Copy::copied_tokens() const {
  uint64_t tokens = 0;
  for (const auto& [id, copied] : copied_) tokens = std::accumulate(copied.begin(), copied.end(), tokens);
  return tokens;
}

void Copy::settle_writes() {
  while (!writes_.empty()) {
    try {
      finish_writes(0);
    } catch (const Refused&) {  // NOLINT(bugprone-empty-catch): the next attempt sees what has landed
    }
  }
}

// Swapped sequences go first and one at a time, since neither pool need have room for two of them.
uint64_t Copy::copy_missing(const std::vector<Session>& sources, const std::vector<v1::Sequence>& sequences,
                            uint32_t chunk_tokens, bool in_use, const Progress& progress) {
  std::vector<Chunk> running;
  std::map<uint64_t, std::vector<Chunk>> swapped;
  uint64_t all_tokens = 0;
  for (const v1::Sequence& sequence : sequences) {
    std::vector<uint32_t>& copied = copied_[sequence.id()];
    copied.resize(sequence.lengths_size());
    if (copied.empty()) continue;
    if (std::ranges::max(sequence.lengths()) == 0 && !in_use) start_empty({{0, 0, 0}, sequence});
    std::vector<Chunk>& chunks = sequence.swapped() && !in_use ? swapped[sequence.id()] : running;
    for (const Piece& piece : missing_pieces(sequence, copied, staged_.front().layers(), chunk_tokens)) {
      chunks.push_back({piece, sequence});
      all_tokens += piece.tokens;
    }
  }

  uint64_t done = 0;
  const auto count = [&](uint32_t tokens) {
    if (progress) progress(done += tokens, all_tokens);
  };
  for (auto& [id, chunks] : swapped) {
    copy_chunks(chunks, in_use, count);
    try_swap_out(sources, id);
    try_swap_out(staged_, id);
  }
  copy_chunks(running, in_use, count);
  return all_tokens;
}

void Copy::copy_chunks(std::vector<Chunk>& chunks, bool in_use, const std::function<void(uint32_t tokens)>& count) {
  for (size_t next = 0, next_read = 0; next < chunks.size(); ++next) {
    Interruptible::check();
    for (; next_read < std::min(next + readers_in_use_, chunks.size()); ++next_read) {
      if (chunks[next_read].tokens > 0) read(chunks[next_read], next_read % readers_in_use_);
    }
    const Chunk chunk = std::move(chunks[next]);
    const uint32_t copied = copied_[chunk.sequence.id()][chunk.layer];
    if (chunk.tokens == 0) {
      start_empty(chunk);
    } else if ((chunk.skips || copied == chunk.position) && has_arrived(chunk, in_use)) {
      write(chunk);
      finish_writes(kWritesInFlight * staged_.size());
      count(chunk.tokens);
    } else if (chunk.skips && copied == 0) {
      break;  // the other layers would take this one's pages from position 0 on
    }
  }
  finish_writes(0);
}

void Copy::note_written(const Chunk& chunk) {
  std::vector<uint32_t>& copied = copied_[chunk.sequence.id()];
  copied[chunk.layer] = chunk.position + chunk.tokens;
  if (!chunk.skips) return;
  for (const uint32_t layer : staged_.front().layers()[chunk.layer].layers())
    copied[layer] = std::max(copied[layer], chunk.position);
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

// Only an append starts a sequence or skips, so it gets a token, and loses it again.
void Copy::start_empty(const Chunk& chunk) {
  finish_writes(0);
  for (const Session& staged : staged_) {
    Step step = outline(staged, chunk.sequence.id(), {chunk.layer, chunk.position, 1, chunk.skips});
    const auto fill = [](v1::Tensor& to) { to.mutable_data()->resize(kValueBytes * to.shape(1) * to.shape(2)); };
    fill(*step.mutable_k());
    if (step.has_v()) fill(*step.mutable_v());
    chunk.add_scales(step);
    staged.step(step);
    staged.truncate(chunk.layer, {chunk.sequence.id()}, {chunk.position});
  }
  note_written(chunk);
}

// Leaves every target with just the tokens that all of them have, and the source has still.
void Copy::drop_invalid() {
  if (copied_.empty()) return;
  std::map<uint64_t, std::vector<std::vector<uint32_t>>> held;  // by sequence, target and layer
  for (const auto& [id, copied] : copied_) held[id].assign(staged_.size(), std::vector<uint32_t>(copied.size()));
  for (size_t i = 0; i < staged_.size(); ++i) {
    for (const v1::Sequence& each : staged_[i].list())
      held.at(each.id())[i].assign(each.lengths().begin(), each.lengths().end());
  }
  for (const auto& [id, lengths] : held) cut_to_copied(id, lengths);
}

// If a target's window has freed what it would have to go back to, the sequence is copied afresh.
void Copy::cut_to_copied(uint64_t sequence, const std::vector<std::vector<uint32_t>>& held) try {
  std::vector<uint32_t>& copied = copied_[sequence];
  for (uint32_t layer = 0; layer < copied.size(); ++layer) {
    for (const std::vector<uint32_t>& lengths : held) copied[layer] = std::min(copied[layer], lengths[layer]);
    for (size_t i = 0; i < staged_.size(); ++i) {
      if (held[i][layer] > copied[layer]) staged_[i].truncate(layer, {sequence}, {copied[layer]});
    }
  }
} catch (const Refused& refused) {
  if (refused.reason() != Reason::kBadPosition) throw;
  for (const Session& staged : staged_) staged.release({sequence});
  std::ranges::fill(copied_[sequence], 0);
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
  int64_t spare_heads = 0;
  for (const Pending<v1::ReadCacheResponse>& read : chunk.reads) {
    keys.push_back(read.wait().mutable_k());
    values.push_back(read.wait().mutable_v());
    spare_heads += keys.back()->shape(1);
  }
  for (const Session& staged : staged_) spare_heads -= staged.layers()[chunk.layer].kv_heads();

  uint32_t first_head = 0;
  for (const Session& staged : staged_) {
    const v1::LayerGroup& shape = staged.layers()[chunk.layer];
    Step step = outline(staged, chunk.sequence.id(), chunk);
    chunk.add_scales(step);
    if (spare_heads != 0) {
      *step.mutable_k() = *keys.front();  // every shard has the whole of a latent layer
    } else {
      gather(*step.mutable_k(), first_head, keys);
      if (step.has_v()) gather(*step.mutable_v(), first_head, values);
    }
    first_head += shape.kv_heads();
    bytes_ += chunk.tokens * token_elements(shape) * size_of(cache_of(staged).dtype());
    writes_.push_back(staged.submit(std::move(step)));
  }
  note_written(chunk);
}

}  // namespace attnd::client
