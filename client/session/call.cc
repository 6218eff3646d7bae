#include "attnd/client/session/call.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>

namespace attnd::client {
namespace {

Footprint footprint_of(std::optional<uint32_t> layer, const auto& sequences) {
  Footprint footprint{layer, {sequences.begin(), sequences.end()}};
  std::ranges::sort(footprint.sequences);
  return footprint;
}

}  // namespace

bool Footprint::overlaps(const Footprint& other) const {
  return (!layer || !other.layer || layer == other.layer) && shares_a_sequence(other);
}

bool Footprint::shares_a_sequence(const Footprint& other) const {
  return std::ranges::any_of(sequences, [&](uint64_t id) { return std::ranges::binary_search(other.sequences, id); });
}

// A row does not say that it is in the scheduler's pages, where any append may overwrite what another row reads.
bool Call::spoils(const Call& earlier, const Layers& layers, bool may_use_scheduler_pages) const {
  const bool appends_in_its_layer = changes && footprint.layer == earlier.footprint.layer;
  const uint32_t its_layer = earlier.footprint.layer.value_or(layers.size());
  // A group keeps what the last append of each layer saw. A step that only attends may look further back.
  if (frees_pages(layers) && (appends_in_its_layer || !earlier.changes) && its_layer < layers.size() &&
      layers.group_of(step->layer()) == layers.group_of(its_layer) && footprint.shares_a_sequence(earlier.footprint)) {
    return true;
  }
  return std::ranges::any_of(step->rows(), [&](const v1::Row& row) {
    if (row.at_end() || row.tokens() == 0) return false;
    if (appends_in_its_layer && may_use_scheduler_pages && !row.rewind()) return true;
    return (row.has_page_table() || (appends_in_its_layer && row.rewind())) &&
           std::ranges::binary_search(earlier.footprint.sequences, row.sequence());
  });
}

bool Call::frees_pages(const Layers& layers) const {
  return changes && step->layer() < layers.size() && client::frees_pages(layers[step->layer()]);
}

bool Call::is_same_as(Call& other) {
  if (kind != other.kind || !other.request) return false;
  set_number(*request, 0);
  set_number(*other.request, 0);
  return google::protobuf::util::MessageDifferencer::Equals(*request, *other.request);
}

void Call::describe(Step& from) {
  kind = Kind::kStep;
  step = &from;
  changes = from.has_k();
  footprint.layer = from.layer();
  footprint.sequences.reserve(from.rows_size());
  for (const v1::Row& row : from.rows()) {
    if (row.tokens() == 0) continue;
    footprint.sequences.push_back(row.sequence());
    if (row.at_end()) at_end.push_back(row.sequence());
  }
  std::ranges::sort(footprint.sequences);
}

void Call::describe(const v1::ForkRequest& fork) {
  kind = Kind::kFork;
  changes = true;
  footprint = footprint_of(std::nullopt, fork.targets());
}

void Call::describe(const v1::AdoptRequest& adopt) {
  kind = Kind::kAdopt;
  changes = true;
  footprint.sequences = {adopt.sequence()};
}

void Call::describe(const v1::KeepPathsRequest& keep) {
  kind = Kind::kKeepPaths;
  changes = true;
  for (const v1::KeptPath& path : keep.paths()) footprint.sequences.push_back(path.sequence());
  std::ranges::sort(footprint.sequences);
}

void Call::describe(const v1::ReleaseRequest& release) {
  kind = Kind::kRelease;
  changes = true;
  footprint = footprint_of(std::nullopt, release.sequences());
}

void Call::describe(const v1::TruncateRequest& truncate) {
  changes = true;
  footprint = footprint_of(truncate.layer(), truncate.sequences());
}

}  // namespace attnd::client
