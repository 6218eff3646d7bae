// Which earlier positions a token sees: all of them, a sliding window, or those of its own chunk.
#pragma once

#include <compare>
#include <cstdint>

namespace attnd::abi {

class Window {
 public:
  Window() = default;

  // A size of 0 hides nothing, and nor does one past every position.
  static constexpr Window sliding(uint32_t size) { return Window(size < kChunked ? size : 0); }
  static constexpr Window chunked(uint32_t size) { return Window(size != 0 && size < kChunked ? size | kChunked : 0); }

  constexpr bool hides_any() const { return bits_ != 0; }

  // Of the token at `position`. It never falls as that rises.
  constexpr uint32_t first_seen(uint32_t position) const {
    if (bits_ > kChunked) [[unlikely]]
      return position - position % (bits_ - kChunked);
    return bits_ == 0 || position < bits_ ? 0 : position + 1 - bits_;
  }

  auto operator<=>(const Window&) const = default;

 private:
  static constexpr uint32_t kChunked = 1U << 31;

  constexpr explicit Window(uint32_t bits) : bits_(bits) {}

  uint32_t bits_;
};

}  // namespace attnd::abi
