#include "attnd/server/admission/prescan.h"

#include <google/protobuf/wire_format.h>

#include <algorithm>
#include <span>

#include "attnd/runtime/refuse.h"
#include "attnd/server/base/status.h"

namespace attnd::server {
namespace {

namespace pb = google::protobuf;
using Wire = pb::internal::WireFormatLite;

// This much over a limit is still parsed, so that a call which is malformed too is refused as that.
constexpr uint64_t kSpareRows = 65536;
constexpr uint64_t kSpareValues = 1 << 20;
constexpr uint64_t kFieldsInRow = 12;

// What each becomes. A list doubles as it grows, and ids are copied to be sorted.
constexpr uint64_t kBytesForRow = 512;
constexpr uint64_t kBytesForId = 24;
constexpr uint64_t kBytesForValue = 12;

// Where a message lies in the request.
struct Path {
  const pb::Descriptor& type;
  const Path* parent = nullptr;
  const pb::FieldDescriptor* field = nullptr;
  uint64_t index = 0;

  std::string text() const {
    if (parent == nullptr) return std::string(type.name());
    return fmt::format("{}.{}{}", parent->text(), field->name(),
                       field->is_repeated() ? fmt::format("[{}]", index) : "");
  }
};

bool can_carry(Wire::WireType wire, const pb::FieldDescriptor& field) {
  return wire == pb::internal::WireFormat::WireTypeForFieldType(field.type()) ||
         (wire == Wire::WIRETYPE_LENGTH_DELIMITED && field.is_packable());
}

void require_at_most(const char* what, uint64_t count, uint64_t most, const char* limit_name, uint64_t limit) {
  if (count <= most) return;
  throw Refused(refuse(Reason::kOverLimit, "the number of {} is {} or more, but limits.{} allows {}", what, count,
                       limit_name, limit));
}

// No message of a request contains itself, or a repeated message other than rows and paths, which count as rows. Its
// only lists of 64 bits are of ids, and the only field 1 that is a fixed64 is the handle.
class Prescan {
 public:
  Prescan(pb::io::CodedInputStream& bytes, const Limits& limits) : bytes_(bytes), limits_(limits) {}

  Prescanned result() const {
    return {rows_ * kBytesForRow + ids_ * kBytesForId + values_ * kBytesForValue, Handle{handle_}};
  }

  bool pass_fields(const Path& path) {
    while (const uint32_t tag = bytes_.ReadTag()) {
      const int number = Wire::GetTagFieldNumber(tag);
      const pb::FieldDescriptor* field = path.type.FindFieldByNumber(number);
      if (field == nullptr || !can_carry(Wire::GetTagWireType(tag), *field)) {
        if (!Wire::SkipField(&bytes_, tag)) return false;
        throw Refused(malformed("{}.{} is a field that {} does not have, or not with that wire type", path.text(),
                                number, path.type.name()));
      }
      if (!pass_value(path, *field, tag)) return false;
    }
    return bytes_.ConsumedEntireMessage();
  }

 private:
  bool pass_value(const Path& path, const pb::FieldDescriptor& field, uint32_t tag) {
    if (field.is_packable() && Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED) return pass_packed(field);
    count(field, 1);
    if (field.message_type() != nullptr) return pass_message(path, field);
    if (field.enum_type() != nullptr) return pass_enum(path, field);
    if (field.type() == pb::FieldDescriptor::TYPE_FIXED64 && field.number() == 1)
      return bytes_.ReadLittleEndian64(&handle_);
    return Wire::SkipField(&bytes_, tag);
  }

  bool pass_message(const Path& path, const pb::FieldDescriptor& field) {
    const Path inner{*field.message_type(), &path, &field, field.is_repeated() ? rows_++ : 0};
    require_at_most("rows", rows_, limits_.rows + kSpareRows, "rows", limits_.rows);
    int length = 0;
    if (!bytes_.ReadVarintSizeAsInt(&length)) return false;
    const auto outer = bytes_.PushLimit(length);
    if (!pass_fields(inner)) return false;
    bytes_.PopLimit(outer);
    return true;
  }

  bool pass_enum(const Path& path, const pb::FieldDescriptor& field) {
    uint32_t value = 0;
    if (!bytes_.ReadVarint32(&value)) return false;
    if (field.enum_type()->FindValueByNumber(static_cast<int>(value)) != nullptr) return true;
    throw Refused(malformed("{}.{} is {}, which is not a {}", path.text(), field.name(), static_cast<int>(value),
                            field.enum_type()->name()));
  }

  // A varint has one byte without the top bit.
  bool pass_packed(const pb::FieldDescriptor& field) {
    int left = 0;
    if (!bytes_.ReadVarintSizeAsInt(&left)) return false;
    if (left == 0 || field.type() == pb::FieldDescriptor::TYPE_FLOAT) {
      count(field, std::max<uint64_t>(left / sizeof(float), 1));
      return bytes_.Skip(left);
    }
    for (int size = 0; left > 0; left -= size) {
      const void* data = nullptr;
      if (!bytes_.GetDirectBufferPointer(&data, &size)) return false;
      size = std::min(size, left);
      const std::span piece(static_cast<const uint8_t*>(data), size);
      count(field, std::ranges::count_if(piece, [](uint8_t byte) { return byte < 0x80; }));
      if (!bytes_.Skip(size)) return false;
    }
    return true;
  }

  // A field that is not a list counts too, as it may be sent any number of times.
  void count(const pb::FieldDescriptor& field, uint64_t more) {
    if (field.is_repeated() && field.type() == pb::FieldDescriptor::TYPE_UINT64) {
      return require_at_most("ids", ids_ += more, limits_.sequences + kSpareValues, "sequences", limits_.sequences);
    }
    require_at_most("pages and other values", values_ += more,
                    limits_.table_entries + rows_ * kFieldsInRow + std::max<uint64_t>(kSpareValues, limits_.tokens),
                    "table_entries", limits_.table_entries);
  }

  pb::io::CodedInputStream& bytes_;
  const Limits& limits_;
  uint64_t rows_ = 0;
  uint64_t ids_ = 0;
  uint64_t values_ = 0;
  uint64_t handle_ = 0;
};

}  // namespace

std::optional<Prescanned> prescan(pb::io::CodedInputStream& bytes, const pb::Descriptor& type, const Limits& limits) {
  Prescan scan(bytes, limits);
  return scan.pass_fields({type}) ? std::optional(scan.result()) : std::nullopt;
}

}  // namespace attnd::server
