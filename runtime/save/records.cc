#include "attnd/runtime/save/records.h"

#include <xxhash.h>

#include <algorithm>

#include "attnd/common/random.h"

namespace attnd::save {
namespace {

constexpr std::array<char, 8> kMagic = {'a', 't', 't', 'n', 'd', '-', 'k', 'v'};
constexpr std::array<char, 8> kClusterMagic = {'a', 't', 't', 'n', 'd', 'c', 'l', 's'};  // the Python client's

struct Header {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t check;  // of the version
  uint64_t seed;
};

struct Frame {
  uint64_t length;
  Kind kind;
  uint32_t check;  // of the two before
};

template <typename T>
T value_at(std::span<const std::byte> bytes) {
  return FieldReader(bytes).take<T>();
}

}  // namespace

void damaged(const char* why) { throw Stop{malformed("the file is damaged: {}", why)}; }

void Batch::follow(const Batch& previous) {
  first_seed_ = previous.first_seed_ + previous.size();
  used_ = 0;
  records_.clear();
}

std::span<std::byte> Batch::grow(size_t bytes) {
  if (used_ + bytes > memory_.size()) memory_.resize(used_ + bytes);
  return std::span(memory_).subspan(std::exchange(used_, used_ + bytes), bytes);
}

uint64_t Batch::checksum(size_t record, std::span<const std::byte> bytes) const {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), first_seed_ + record);
}

void Batch::start_file() {
  const Header header{kMagic, kVersion, ~kVersion, first_seed_ = random_word()};
  std::memcpy(grow(sizeof header).data(), &header, sizeof header);
}

void Batch::add(Kind kind, const Fields& fields, size_t more_bytes) {
  Frame frame{fields.bytes().size() + more_bytes, kind};
  frame.check = checksum(size(), std::as_bytes(std::span(&frame, 1)).first(offsetof(Frame, check)));
  std::memcpy(grow(sizeof frame).data(), &frame, sizeof frame);
  records_.push_back({kind, used_, frame.length});
  std::ranges::copy(fields.bytes(), grow(frame.length + sizeof(uint64_t)).begin());
}

void Batch::seal(size_t record) {
  const uint64_t sum = checksum(record, payload(record));
  std::memcpy(payload(record).data() + records_[record].length, &sum, sizeof sum);
}

// Memory grows only as the bytes arrive.
void Batch::read(const Source& source, uint64_t bytes) {
  while (bytes > 0) {
    std::span<std::byte> rest = grow(std::min<uint64_t>(bytes, kBytes));
    for (bytes -= rest.size(); !rest.empty();) {
      const size_t count = source(rest);
      if (count == 0) throw Stop{malformed("the file is cut short")};
      rest = rest.subspan(count);
    }
  }
}

void Batch::read_header(const Source& source) {
  read(source, sizeof kMagic);
  const auto magic = value_at<decltype(Header::magic)>(bytes());
  if (magic == kClusterMagic)
    throw Stop{malformed("the file was saved by a cluster, so only a cluster can restore it")};
  if (magic != kMagic) throw Stop{malformed("the file is not a saved cache")};
  read(source, sizeof(Header) - sizeof kMagic);
  const auto header = value_at<Header>(bytes());
  if (header.check != ~header.version) damaged("its version fails its check");
  if (header.version != kVersion) {
    throw Stop{
        malformed("the file has version {} of the format, but this attnd reads only {}", header.version, kVersion)};
  }
  first_seed_ = header.seed;
}

void Batch::read_record(const Source& source, uint64_t most_bytes) {
  read(source, sizeof(Frame));
  const std::span<const std::byte> raw = bytes().last(sizeof(Frame));
  const auto frame = value_at<Frame>(raw);
  if (frame.check != static_cast<uint32_t>(checksum(size(), raw.first(offsetof(Frame, check)))))
    damaged("a record's length fails its checksum");
  if (frame.length > most_bytes) {
    throw Stop{refuse(Reason::kOverLimit, "the file is too large: a record has {} bytes, but the limits allow {}",
                      frame.length, most_bytes)};
  }
  records_.push_back({frame.kind, used_, frame.length});
  read(source, frame.length);
  read(source, sizeof(uint64_t));
}

bool Batch::is_intact(size_t record) {
  const std::span<const std::byte> own = payload(record);
  return value_at<uint64_t>({own.data() + own.size(), sizeof(uint64_t)}) == checksum(record, own);
}

}  // namespace attnd::save
