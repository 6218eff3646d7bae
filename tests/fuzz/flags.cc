// An input is the value of a size, of a duration and of a count.
#include "attnd/server/config/flags.h"

#include "attnd/tests/fuzz/require.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using attnd::fuzz::require;
  using namespace std::chrono_literals;
  const std::string value(data, data + size);
  for (const char* flag : {"--lane-size", "--cache-size", "--peer-timeout", "--park-after", "--max-calls"}) {
    try {
      const char* const words[] = {"attnd", flag, value.c_str()};
      const std::optional<attnd::server::Flags> flags = attnd::server::parse_flags(3, words);
      if (!flags) continue;
      require(flags->lanes.bytes >= 1 << 16 && flags->lanes.bytes <= 1 << 30, "a size is in range");
      require(flags->load.peer_timeout >= 1s && flags->load.peer_timeout <= 24h, "a duration is in range");
      require(flags->load.calls >= 1 && flags->load.calls <= 16384, "a count is in range");
    } catch (const attnd::server::BadFlag& error) {
      require(std::string_view(error.what()).find(flag) != std::string_view::npos, "an error names its flag");
    }
  }
  return 0;
}
