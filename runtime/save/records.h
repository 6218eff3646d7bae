// The framing of a saved cache: a header, and then records that each have a checksum. Numbers are little-endian.
#pragma once

#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "attnd/runtime/refuse.h"
#include "attnd/runtime/step.h"

namespace attnd::save {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kVersion = 1;

// In the order that they come, but for encodings, each of which comes just before the first page that has it.
enum class Kind : uint32_t { kShape = 1, kEncoding, kPage, kSchedulerPage, kName, kSequence, kEnd };

// Of a page's record.
enum PageFlag : uint32_t { kRunning = 1, kSwapped = 2, kPublished = 4 };

// What ends a restore. It is caught before the caller sees it.
struct Stop {
  Refusal refusal;
};

[[noreturn]] void damaged(const char* why);

// Gathers a record's payload.
class Fields {
 public:
  template <typename T>
  Fields& add(const T& value) {
    static_assert(std::has_unique_object_representations_v<T> || std::is_floating_point_v<T>);
    return add_bytes(std::as_bytes(std::span(&value, 1)));
  }
  Fields& add_bytes(std::span<const std::byte> more) {
    bytes_.insert(bytes_.end(), more.begin(), more.end());
    return *this;
  }

  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  std::vector<std::byte> bytes_;
};

// Takes one apart again.
class FieldReader {
 public:
  explicit FieldReader(std::span<const std::byte> bytes) : rest_(bytes) {}

  std::span<const std::byte> take_bytes(uint64_t count) {
    if (count > rest_.size()) damaged("a record is too short");
    return std::exchange(rest_, rest_.subspan(count)).first(count);
  }
  template <typename T = uint32_t>
  T take() {
    T value;
    std::memcpy(&value, take_bytes(sizeof value).data(), sizeof value);
    return value;
  }
  size_t left() const { return rest_.size(); }
  void finish() const {
    if (!rest_.empty()) damaged("a record is too long");
  }

 private:
  std::span<const std::byte> rest_;
};

// Consecutive records, as they lie in the file. Its memory is kept for the next ones.
class Batch {
 public:
  // About this much is handled at a time.
  static constexpr size_t kBytes = 32 << 20;

  size_t size() const { return records_.size(); }
  bool is_full() const { return used_ >= kBytes; }
  std::span<const std::byte> bytes() const { return {memory_.data(), used_}; }
  Kind kind(size_t record) const { return records_[record].kind; }
  std::span<std::byte> payload(size_t record) { return {&memory_[records_[record].payload], records_[record].length}; }

  // Starts on the records that follow those of `previous`, which may be itself.
  void follow(const Batch& previous);

  // To write. The first is the file's header. A record must be sealed once its payload is filled in, by any thread.
  void start_file();
  void add(Kind kind, const Fields& fields, size_t more_bytes = 0);
  void seal(size_t record);

  // To read. A record must be intact before its payload is trusted, which any thread may ask.
  void read_header(const Source& source);
  void read_record(const Source& source, uint64_t most_bytes);
  bool is_intact(size_t record);

 private:
  struct Record {
    Kind kind;
    size_t payload;
    size_t length;
  };

  std::span<std::byte> grow(size_t bytes);
  void read(const Source& source, uint64_t bytes);
  uint64_t checksum(size_t record, std::span<const std::byte> bytes) const;

  std::vector<std::byte> memory_;
  size_t used_ = 0;
  std::vector<Record> records_;
  uint64_t first_seed_ = 0;  // each record's is one more than the last one's
};

}  // namespace attnd::save
