// The one way that sequences move: a copy is made on other daemons, under a name of its own, and only then published.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "attnd/client/client.h"

namespace attnd::client {

// The lineage of a copy that has all that this original has.
v1::Lineage copy_of(const v1::Lineage& original);
// Whether `one` is the same sequence or name as `other`, and has nothing that `other` lacks.
bool is_superseded(const v1::Lineage& one, const v1::Lineage& other);

// Where a copy of that name's sequences is made.
std::string staging_name(const std::string& name);

// Both ends are groups of shards, which divide each layer's K/V heads in order, and not always alike. A latent layer
// may instead be whole on every shard. For one thread at a time. Calls throw a CallError, which names the daemon.
class Copy {
 public:
  // Of each layer.
  using Progress = std::function<void(uint64_t copied_tokens, uint64_t all_tokens)>;

  // `name` is the one that is copied from. What an earlier copy of it has left on the targets is released.
  Copy(const std::vector<Client>& targets, const std::string& name, uint64_t chunk_bytes);
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;
  // Releases what has not been published. If that fails, or the process dies, a lease does.
  ~Copy();

  // The most tokens in a message, with sources of those limits. It is 0 if not even one fits.
  uint32_t chunk_tokens(const v1::Limits& source_limits) const;

  // Of keys and values that it has written, at the size of the targets' dtype.
  uint64_t bytes() const { return bytes_; }

  // The source has lost its tokens from `position` on, whatever it has there now.
  void rewind(uint64_t sequence, uint32_t layer, uint32_t position);
  // Copies what the listed sequences have and the copy lacks. If they are `in_use`, a layer that has shrunk since it
  // was listed, or whose window has moved on, is left short. If not, one that is swapped out is so again afterwards,
  // and so is its copy if the targets have room. Returns the number of tokens that it lacked, of each layer.
  uint64_t catch_up(const std::vector<Session>& sources, const std::vector<v1::Sequence>& sequences, bool in_use,
                    const Progress& progress = {});

  // The two ways to end. The first gives the whole copy a name, on its one target. The second hands one sequence to a
  // session on one of the targets.
  void publish(const std::string& name, std::chrono::seconds lease, uint64_t tag, const v1::Lineage& lineage);
  void publish(size_t target, const Session& to, const v1::Sequence& original) const;

 private:
  struct Chunk;

  uint64_t copy_missing(const std::vector<Session>& sources, const std::vector<v1::Sequence>& sequences,
                        uint32_t chunk_tokens, bool in_use, const Progress& progress);
  void copy_chunks(std::vector<Chunk>& chunks, bool in_use, const std::function<void(uint32_t tokens)>& count);
  void start_empty(const Chunk& chunk);
  void note_written(const Chunk& chunk);
  void drop_invalid();
  void cut_to_copied(uint64_t sequence, const std::vector<std::vector<uint32_t>>& held);
  uint64_t copied_tokens() const;
  void read(Chunk& chunk, size_t reader);
  static bool has_arrived(const Chunk& chunk, bool in_use);
  void write(const Chunk& chunk);
  void finish_writes(size_t left);
  void settle_writes();

  std::vector<Session> staged_;
  std::vector<std::vector<Session>> readers_;  // several of each source
  uint64_t chunk_bytes_;
  std::map<uint64_t, std::vector<uint32_t>> copied_;  // by sequence and layer: the tokens that both ends have
  uint64_t bytes_ = 0;
  size_t readers_in_use_;
  std::deque<Pending<Reply>> writes_;
};

}  // namespace attnd::client
