#include "attnd/runtime/cache/names.h"

#include "attnd/common/random.h"

namespace attnd {
namespace {

constexpr size_t kRememberedEndings = 65536;

}  // namespace

void Name::detach() {
  is_detached = true;
  is_being_moved = false;
  for (auto& [id, sequence] : sequences) sequence.is_orphan = false;
}

std::optional<Handle> Names::handle_of(std::string_view text) const {
  const auto found = handles_.find(text);
  return found == handles_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<NameInfo> Names::list() const {
  std::vector<NameInfo> list;
  for (const auto& [text, handle] : handles_) {
    const Name& name = names_.at(handle);
    NameInfo info{.name = text, .lease = name.lease, .sequences = static_cast<uint32_t>(name.sequences.size())};
    info.tag = name.tag;
    info.lineage = name.lineage;
    info.detached = name.is_detached;
    info.idle = std::chrono::duration_cast<std::chrono::milliseconds>(Name::Clock::now() - name.last_call);
    for (const auto& [id, sequence] : name.sequences) {
      info.scheduler_sequences += sequence.in_scheduler_pages();
      info.pages += sequence.in_scheduler_pages() ? 0 : sequence.held_pages();
    }
    list.push_back(std::move(info));
  }
  return list;
}

std::vector<Handle> Names::handles() const {
  std::vector<Handle> all;
  for (const auto& [text, handle] : handles_) all.push_back(handle);
  return all;
}

Opened Names::open(std::string_view text, std::chrono::milliseconds lease, bool for_move) {
  Handle handle{};
  while (handle == Handle{} || names_.contains(handle) || endings_.contains(handle)) handle = Handle{random_word()};

  const auto [entry, is_new] = handles_.try_emplace(std::string(text), handle);
  Name name =
      is_new ? Name{.text = entry->first, .lineage = {random_word()}} : retire(entry->second, Ending::kReopened);
  const bool fenced = !is_new && !name.is_detached;
  for (auto& [id, sequence] : name.sequences) sequence.is_orphan = fenced && !for_move;
  name.is_detached = name.is_being_moved = for_move;
  name.calls = {};
  name.lease = lease;
  name.last_call = Name::Clock::now();
  names_.emplace(handle, std::move(name));
  entry->second = handle;
  return {handle, !is_new, fenced};
}

Name* Names::find(Handle handle) {
  const auto found = names_.find(handle);
  if (found == names_.end()) return nullptr;
  Name& name = found->second;
  name.last_call = Name::Clock::now();
  return &name;
}

void Names::rename(Handle handle, std::string_view text, std::chrono::milliseconds lease) {
  Name& name = names_.at(handle);
  handles_.erase(name.text);
  handles_.emplace(text, handle);
  name.text = text;
  name.lease = lease;
  name.last_call = Name::Clock::now();
}

void Names::erase(Handle handle, Ending ending) { handles_.erase(retire(handle, ending).text); }

Name Names::retire(Handle handle, Ending ending) {
  if (ended_.size() == kRememberedEndings) {
    endings_.erase(ended_.front());
    ended_.pop_front();
  }
  ended_.push_back(handle);
  endings_.emplace(handle, ending);
  return std::move(names_.extract(handle).mapped());
}

Refusal Names::stale(Handle handle) const {
  const auto because = [](const char* cause) { return refuse(Reason::kStaleHandle, "handle is stale: {}", cause); };
  const auto found = endings_.find(handle);
  if (found == endings_.end()) {
    if (ended_.size() == kRememberedEndings) return because("it is from another instance, or it ended long ago");
    return because("it is from another instance, so the daemon has restarted or is not the one that gave it");
  }
  switch (found->second) {
    case Ending::kReopened: return because("its name was reopened, by another client or by a move");
    case Ending::kClosed: return because("its name was closed");
    default: return because("its lease expired, and its sequences were released");
  }
}

std::vector<Handle> Names::expired(uint64_t finished_jobs) {
  const auto now = Name::Clock::now();
  std::vector<Handle> handles;
  for (auto& [handle, name] : names_) {
    if (name.last_job > finished_jobs || name.is_being_moved) name.last_call = now;
    const auto silence = std::chrono::duration_cast<std::chrono::milliseconds>(now - name.last_call);
    if (name.lease.count() > 0 && silence > name.lease) handles.push_back(handle);
  }
  return handles;
}

}  // namespace attnd
