// An input is a whole file, and then the header of one.
#include "attnd/client/safetensors.h"

#include <sys/mman.h>
#include <unistd.h>

#include "attnd/client/tensor.h"
#include "attnd/tests/fuzz/require.h"

namespace attnd::fuzz {
namespace {

void try_to_read(const std::string& contents) {
  static const int file = memfd_create("safetensors", 0);
  require(ftruncate(file, 0) == 0 && pwrite(file, contents.data(), contents.size(), 0) >= 0, "the file is written");
  try {
    for (const auto& [name, tensor] :
         client::read_safetensors("/proc/self/fd/" + std::to_string(file), {"q"}).tensors) {
      uint64_t bytes = client::size_of(tensor.dtype());
      for (const uint32_t extent : tensor.shape()) bytes *= extent;
      require(tensor.data().size() == bytes, "a tensor has the bytes of its shape");
    }
  } catch (const client::FileError& error) {
    require(std::string_view(error.what()).starts_with("/proc/self/fd/"), "an error names its file");
  }
}

}  // namespace
}  // namespace attnd::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string input(data, data + size);
  attnd::fuzz::try_to_read(input);
  attnd::fuzz::try_to_read(std::string(reinterpret_cast<const char*>(&size), sizeof size) + input +
                           std::string(64, 'x'));
  return 0;
}
