#include "attnd/runtime/names.h"

namespace attnd {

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
    for (const auto& [id, sequence] : name.sequences) {
      info.scheduler_sequences += sequence.in_scheduler_pages();
      info.pages += sequence.in_scheduler_pages() ? 0 : sequence.table.size();
    }
    list.push_back(std::move(info));
  }
  return list;
}

Opened Names::open(std::string_view text, std::chrono::milliseconds lease) {
  Handle handle{};
  while (handle == Handle{} || names_.contains(handle)) handle = Handle{uint64_t{random_()} << 32 | random_()};

  const auto [entry, is_new] = handles_.try_emplace(std::string(text), handle);
  Name name = is_new ? Name{.text = entry->first} : std::move(names_.extract(entry->second).mapped());
  name.lease = lease;
  name.last_call = Name::Clock::now();
  names_.emplace(handle, std::move(name));
  entry->second = handle;
  return {handle, !is_new};
}

Name* Names::find(Handle handle) {
  const auto found = names_.find(handle);
  if (found == names_.end()) return nullptr;
  Name& name = found->second;
  if (name.lease.count() > 0) name.last_call = Name::Clock::now();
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

void Names::erase(Handle handle) { handles_.erase(names_.extract(handle).mapped().text); }

std::vector<Handle> Names::expired(uint64_t finished_jobs) {
  const auto now = Name::Clock::now();
  std::vector<Handle> handles;
  for (auto& [handle, name] : names_) {
    if (name.last_job > finished_jobs) name.last_call = now;
    const auto silence = std::chrono::duration_cast<std::chrono::milliseconds>(now - name.last_call);
    if (name.lease.count() > 0 && silence > name.lease) handles.push_back(handle);
  }
  return handles;
}

}  // namespace attnd
