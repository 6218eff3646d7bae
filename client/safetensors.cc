// The format: the header's size in 8 little-endian bytes, the header as JSON, then the tensors' bytes.
#include "attnd/client/safetensors.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>

#include "attnd/client/tensor.h"

namespace attnd::client {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr const char* kMetadata = "__metadata__";
constexpr std::string_view kDTypePrefix = "DTYPE_";  // without it, the contract's names are the format's

std::string read_bytes(std::istream& in, uint64_t offset, uint64_t size) {
  std::string bytes(size, '\0');
  if (!in.seekg(static_cast<std::streamoff>(offset)).read(bytes.data(), static_cast<std::streamsize>(size))) {
    throw std::runtime_error("the file ends early");
  }
  return bytes;
}

std::vector<uint64_t> counts_in(const json& entry, const char* key) {
  const json& list = entry.at(key);
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), std::mem_fn(&json::is_number_unsigned))) {
    throw std::runtime_error(fmt::format("{} must be a list of whole numbers", key));
  }
  return list;
}

// `data_start` and `data_bytes` are those of the file's part behind the header.
v1::Tensor read_tensor(std::istream& in, const json& entry, uint64_t data_start, uint64_t data_bytes) {
  const std::string dtype_name = entry.at("dtype");
  v1::DType dtype = v1::DTYPE_UNSPECIFIED;
  if (!v1::DType_Parse(std::string(kDTypePrefix) + dtype_name, &dtype) ||
      (dtype != v1::DTYPE_F32 && dtype != v1::DTYPE_F16 && dtype != v1::DTYPE_BF16)) {
    throw std::runtime_error(fmt::format("dtype is {:?}, but must be F32, F16 or BF16", dtype_name));
  }

  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  const std::vector<uint64_t> shape = counts_in(entry, "shape");
  uint64_t bytes = size_of(dtype);
  for (const uint64_t extent : shape) {
    if (extent > std::numeric_limits<uint32_t>::max() || __builtin_mul_overflow(bytes, extent, &bytes)) {
      throw std::runtime_error(fmt::format("shape [{}] is too large", fmt::join(shape, ", ")));
    }
    tensor.add_shape(static_cast<uint32_t>(extent));
  }

  const std::vector<uint64_t> range = counts_in(entry, "data_offsets");
  if (range.size() != 2 || range[0] > range[1] || range[1] - range[0] != bytes) {
    throw std::runtime_error(
        fmt::format("data_offsets [{}] do not span the {} bytes of its shape", fmt::join(range, ", "), bytes));
  }
  if (range[1] > data_bytes) {
    throw std::runtime_error(fmt::format("it ends at byte {} of {}: the file is cut short", range[1], data_bytes));
  }
  tensor.set_data(read_bytes(in, data_start + range[0], bytes));
  return tensor;
}

std::string header_of(const Safetensors& contents) {
  json header = json::object();
  if (!contents.metadata.empty()) header[kMetadata] = contents.metadata;
  uint64_t offset = 0;
  for (const auto& [name, tensor] : contents.tensors) {
    header[name] = {{"dtype", v1::DType_Name(tensor.dtype()).substr(kDTypePrefix.size())},
                    {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {offset, offset + tensor.data().size()}}};
    offset += tensor.data().size();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');  // aligns the data
  const uint64_t size = text.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + text;
}

}  // namespace

Safetensors read_safetensors(const fs::path& path, const std::vector<std::string>& names) {
  std::error_code error;
  const uint64_t file_bytes = fs::file_size(path, error);
  if (error) throw FileError(path, error.message());
  std::ifstream in(path, std::ios::binary);
  if (!in) throw FileError(path, std::strerror(errno));

  std::string part = "not a safetensors file";
  try {
    uint64_t header_bytes = 0;
    std::memcpy(&header_bytes, read_bytes(in, 0, sizeof header_bytes).data(), sizeof header_bytes);
    const uint64_t data_start = sizeof header_bytes + header_bytes;
    if (header_bytes > kMaxHeaderBytes || data_start > file_bytes) {
      throw std::runtime_error(fmt::format("it claims a header of {} bytes, and has {}", header_bytes, file_bytes));
    }
    const json header = json::parse(read_bytes(in, sizeof header_bytes, header_bytes));
    if (!header.is_object()) throw std::runtime_error("its header is not a JSON object");

    Safetensors contents;
    const auto metadata = header.find(kMetadata);
    if (metadata != header.end() && !metadata->is_null()) metadata->get_to(contents.metadata);
    for (const std::string& name : names) {
      if (!header.contains(name)) continue;
      part = fmt::format("tensor {:?}", name);
      contents.tensors[name] = read_tensor(in, header[name], data_start, file_bytes - data_start);
    }
    return contents;
  } catch (const std::exception& cause) {
    throw FileError(path, part + ": " + cause.what());
  }
}

void write_safetensors(const fs::path& path, const Safetensors& contents) {
  if (fs::exists(path) && !fs::is_regular_file(path)) throw FileError(path, "not a regular file");
  const std::string header = header_of(contents);
  const fs::path target = fs::weakly_canonical(path);  // a symbolic link keeps pointing at the result
  const fs::path draft = fmt::format("{}.{}.tmp", target.string(), getpid());
  std::FILE* file = std::fopen(draft.c_str(), "wbx");
  if (file == nullptr) throw FileError(path, std::strerror(errno));

  const auto put = [&](const std::string& bytes) {
    return std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  };
  bool ok = put(header);
  for (const auto& [name, tensor] : contents.tensors) ok = ok && put(tensor.data());
  ok = ok && std::fflush(file) == 0 && fsync(fileno(file)) == 0;
  ok = std::fclose(file) == 0 && ok;
  if (ok && std::rename(draft.c_str(), target.c_str()) == 0) return;

  const int cause = errno;
  unlink(draft.c_str());
  throw FileError(path, std::strerror(cause));
}

}  // namespace attnd::client
