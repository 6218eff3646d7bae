#pragma once

#include <cstdio>
#include <cstdlib>

namespace attnd::fuzz {

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "broken: %s\n", what);
  std::abort();
}

}  // namespace attnd::fuzz
