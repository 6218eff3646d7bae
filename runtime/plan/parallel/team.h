// The parallel planner is a series of phases, each a loop whose turns are independent. A team runs those loops: on a
// GPU a block of threads, all of which go through the planner's code together, and on the host the one thread here.
//
// Each of a team's loops ends with a barrier. Outside them, the planner only reads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#ifdef __CUDACC__
#define ATTND_PHASE __device__ __forceinline__
#else
#define ATTND_PHASE inline
#endif

namespace attnd::parallel {

// The last of `count` rising values that is at most `value`. The first must be.
ATTND_PHASE uint32_t last_at_most(const uint32_t* values, uint32_t count, uint32_t value) {
  uint32_t first = 0;
  for (; count > 1; count -= count / 2) {
    if (values[first + count / 2] <= value) first += count / 2;
  }
  return first;
}

struct SerialTeam {
  // The threads that share one turn of `for_each_scan`.
  struct Lanes {
    static bool is_first() { return true; }

    // The highest of entries [begin, end), each of which it also shows to `visit`. It may show some zeros past them.
    static uint32_t highest(const uint32_t* entries, uint32_t begin, uint32_t end, auto visit) {
      uint32_t most = 0;
      for (uint32_t i = begin; i < end; ++i) {
        visit(i, entries[i]);
        most = std::max(most, entries[i]);
      }
      return most;
    }

    // A lane has the same entries of [begin, end) here as in `highest`, and may give an `end` of its own.
    static bool any_of(uint32_t begin, uint32_t end, auto test) {
      while (begin < end && !test(begin)) ++begin;
      return begin < end;
    }

    // The first of [begin, end) where the two differ, or `end`.
    static uint32_t mismatch(const uint32_t* a, const uint32_t* b, uint32_t begin, uint32_t end) {
      return std::mismatch(a + begin, a + end, b + begin).first - a;
    }
  };

  // How many turns of `for_each_scan` run at once.
  static uint32_t scans() { return 1; }

  static void for_each(uint32_t count, auto turn) {
    for (uint32_t i = 0; i < count; ++i) turn(i);
  }

  // For turns that each read a run of a page table.
  static void for_each_scan(uint32_t count, auto turn) {
    for (uint32_t i = 0; i < count; ++i) turn(i, Lanes{});
  }

  static bool any_of(uint32_t count, auto turn) {
    bool any = false;
    for (uint32_t i = 0; i < count; ++i) any |= turn(i);
    return any;
  }

  // Sets sums[i] to the sum of the terms before i, for i up to `count` itself, and returns that last one.
  static uint32_t prefix_sums(uint32_t count, uint32_t* sums, auto term) {
    uint32_t sum = 0;
    for (uint32_t i = 0; i < count; ++i) sums[i] = std::exchange(sum, sum + term(i));
    return sums[count] = sum;
  }

  // Sets firsts[i] to the start of its run, where i > 0 is in the run of i - 1 if it `joins`. Returns whether any does.
  static bool find_runs(uint32_t count, uint32_t* firsts, auto joins) {
    return any_of(count, [&](uint32_t i) { return (firsts[i] = i > 0 && joins(i) ? firsts[i - 1] : i) != i; });
  }

  static void sort(auto* keys, uint32_t count) { std::sort(keys, keys + count); }

  static void store(auto& to, const auto& value) { to = value; }

  // Any turns may use these on the same word. They return what it held.
  static uint32_t add(uint32_t& word, uint32_t more) { return std::exchange(word, word + more); }
  static uint32_t raise(uint32_t& word, uint32_t least) { return std::exchange(word, std::max(word, least)); }
  static uint32_t lower(uint32_t& word, uint32_t most) { return std::exchange(word, std::min(word, most)); }
  static uint32_t set_bits(uint32_t& word, uint32_t bits) { return std::exchange(word, word | bits); }
  static uint32_t replace(uint32_t& word, uint32_t expected, uint32_t value) {
    return std::exchange(word, word == expected ? value : word);
  }
};

}  // namespace attnd::parallel
