// Names, their handles and their leases.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "attnd/runtime/cache/call_log.h"
#include "attnd/runtime/cache/sequence_table.h"

namespace attnd {

struct Name {
  using Clock = std::chrono::steady_clock;

  std::string text;
  std::chrono::milliseconds lease{};  // 0 never ends
  Clock::time_point last_call;
  uint64_t last_job = 0;  // the lease does not run while this job does
  SequenceTable sequences;
  Reservation reservation;
  uint64_t tag = 0;
  Lineage lineage;
  CallLog calls;                // of its handle
  bool is_detached = false;     // the next client carries on where this one left off
  bool is_being_moved = false;  // its lease does not run

  void detach();
};

// How a handle stopped being current.
enum class Ending : uint8_t { kReopened, kClosed, kExpired };

class Names {
 public:
  size_t size() const { return names_.size(); }
  std::optional<Handle> handle_of(std::string_view text) const;
  std::vector<NameInfo> list() const;
  std::vector<Handle> handles() const;  // in the order of their names

  // Gives the name, known or not, a new handle.
  Opened open(std::string_view text, std::chrono::milliseconds lease, bool for_move);
  // Unlike `find`, it does not renew the lease.
  const Name& at(Handle handle) const { return names_.at(handle); }
  // Null if the handle is stale. Renews the lease.
  Name* find(Handle handle);
  // No other handle may have that text.
  void rename(Handle handle, std::string_view text, std::chrono::milliseconds lease);
  void erase(Handle handle, Ending ending);
  // For a handle that is not current.
  Refusal stale(Handle handle) const;

  // The handles whose lease has run out, given that jobs up to `finished_jobs` are over.
  std::vector<Handle> expired(uint64_t finished_jobs);

 private:
  Name retire(Handle handle, Ending ending);

  std::unordered_map<Handle, Name> names_;
  std::map<std::string, Handle, std::less<>> handles_;
  std::unordered_map<Handle, Ending> endings_;
  std::deque<Handle> ended_;  // the same, oldest first
};

}  // namespace attnd
