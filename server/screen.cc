#include "attnd/server/screen.h"

#include <google/protobuf/wire_format.h>

#include "attnd/runtime/refuse.h"
#include "attnd/server/status.h"

namespace attnd::server {
namespace {

namespace pb = google::protobuf;
using Wire = pb::internal::WireFormatLite;

// This many rows over the limit are still parsed, so that a step which is malformed too is refused as that.
constexpr uint64_t kSpareRows = 65536;

// Where a message lies in the request.
struct Path {
  const pb::Descriptor& type;
  const Path* parent = nullptr;
  const pb::FieldDescriptor* field = nullptr;
  uint64_t index = 0;

  std::string text() const {
    if (parent == nullptr) return type.name();
    return parent->text() + "." + field->name() + (field->is_repeated() ? fmt::format("[{}]", index) : "");
  }
};

bool can_carry(Wire::WireType wire, const pb::FieldDescriptor& field) {
  return wire == pb::internal::WireFormat::WireTypeForFieldType(field.type()) ||
         (wire == Wire::WIRETYPE_LENGTH_DELIMITED && field.is_packable());
}

// No message of a request contains itself, or a repeated message other than rows.
bool screen_fields(pb::io::CodedInputStream& bytes, const Path& path, const Limits& limits) {
  uint64_t rows = 0;
  while (const uint32_t tag = bytes.ReadTag()) {
    const int number = Wire::GetTagFieldNumber(tag);
    const pb::FieldDescriptor* field = path.type.FindFieldByNumber(number);
    if (field == nullptr || !can_carry(Wire::GetTagWireType(tag), *field)) {
      if (!Wire::SkipField(&bytes, tag)) return false;
      throw Refused(malformed("{}.{} is a field that {} does not have, or not with that wire type", path.text(), number,
                              path.type.name()));
    }

    if (const pb::Descriptor* type = field->message_type()) {
      const Path inner{*type, &path, field, field->is_repeated() ? rows++ : 0};
      if (rows > limits.rows + kSpareRows) {
        throw Refused(refuse(Reason::kOverLimit, "the number of rows is {} or more, but limits.rows allows {}", rows,
                             limits.rows));
      }
      int length = 0;
      if (!bytes.ReadVarintSizeAsInt(&length)) return false;
      const auto outer = bytes.PushLimit(length);
      if (!screen_fields(bytes, inner, limits)) return false;
      bytes.PopLimit(outer);
    } else if (const pb::EnumDescriptor* values = field->enum_type()) {
      uint32_t value = 0;
      if (!bytes.ReadVarint32(&value)) return false;
      if (values->FindValueByNumber(static_cast<int>(value)) != nullptr) continue;
      throw Refused(malformed("{}.{} is {}, which is not a {}", path.text(), field->name(), static_cast<int>(value),
                              values->name()));
    } else if (!Wire::SkipField(&bytes, tag)) {
      return false;
    }
  }
  return bytes.ConsumedEntireMessage();
}

}  // namespace

bool screen(pb::io::CodedInputStream& bytes, const pb::Descriptor& type, const Limits& limits) {
  return screen_fields(bytes, {type}, limits);
}

}  // namespace attnd::server
