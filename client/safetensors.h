// Safetensors files, as the contract's tensors. CMake target: attnd_safetensors.
#pragma once

#include <filesystem>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "attnd/proto/attention.pb.h"

namespace attnd::client {

// `what()` is one line, which names the file and the cause.
class FileError : public std::runtime_error {
 public:
  FileError(const std::filesystem::path& path, const std::string& cause)
      : std::runtime_error(path.string() + ": " + cause) {}
};

struct Safetensors {
  std::map<std::string, v1::Tensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Reads the metadata and those of the named tensors that the file has, which must be F32, F16 or BF16.
// The file's other tensors may be of any type, and are not read.
Safetensors read_safetensors(const std::filesystem::path& path, const std::vector<std::string>& names);

// Replaces the file in one rename, so a failure leaves what was there.
void write_safetensors(const std::filesystem::path& path, const Safetensors& contents);

}  // namespace attnd::client
