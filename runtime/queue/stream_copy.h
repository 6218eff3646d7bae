#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <span>

namespace attnd {

// For bytes that the GPU will read from host memory. Streaming stores leave nothing in the host's caches for those
// reads to wait for. `to` is aligned to 16 bytes.
inline void stream_copy(std::span<const std::byte> from, std::byte* to) {
#ifdef __SSE2__
  for (; from.size() >= sizeof(__m128i); from = from.subspan(sizeof(__m128i)), to += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from.data())));
  }
  _mm_sfence();
#endif
  std::ranges::copy(from, to);
}

}  // namespace attnd
