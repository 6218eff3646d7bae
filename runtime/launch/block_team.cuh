// A thread block as the parallel planner's team. `parallel::SerialTeam` says what each call means.
#pragma once

#include <bit>

#include "attnd/kernels/cuda/ptx/thread.cuh"

namespace attnd::ops {

struct BlockTeam {
  // A warp. It keeps several loads a lane in flight, since the time goes in trips to L2.
  struct Lanes {
    static constexpr uint32_t kLoads = 8;

    static ATTND_DEVICE uint32_t lane() { return threadIdx.x % cuda::kLanes; }
    static ATTND_DEVICE bool is_first() { return lane() == 0; }

    template <typename Visit>
    static ATTND_DEVICE uint32_t highest(const uint32_t* entries, uint32_t begin, uint32_t end, Visit visit) {
      uint32_t most = 0;
      for (uint32_t first = begin + lane(); first < end; first += kLoads * cuda::kLanes) {
        uint32_t held[kLoads];
        load(entries + first, end - first, held);
#pragma unroll
        for (uint32_t i = 0; i < kLoads; ++i) {
          visit(first + i * cuda::kLanes, held[i]);
          most = max(most, held[i]);
        }
      }
      return __reduce_max_sync(cuda::kAllLanes, most);
    }

    template <typename Test>
    static ATTND_DEVICE bool any_of(uint32_t begin, uint32_t end, Test test) {
      for (begin += lane(); begin < end && !test(begin);) begin += cuda::kLanes;
      return __any_sync(cuda::kAllLanes, begin < end);
    }

    static ATTND_DEVICE uint32_t mismatch(const uint32_t* a, const uint32_t* b, uint32_t begin, uint32_t end) {
      __syncwarp();
      for (; begin < end; begin += kLoads * cuda::kLanes) {
        const uint32_t first = min(begin + lane(), end);
        uint32_t ours[kLoads];
        uint32_t theirs[kLoads];
        load(a + first, end - first, ours);
        load(b + first, end - first, theirs);
        uint32_t found = end;
#pragma unroll
        for (uint32_t i = kLoads; i-- > 0;) found = ours[i] != theirs[i] ? first + i * cuda::kLanes : found;
        found = __reduce_min_sync(cuda::kAllLanes, found);
        if (found < end) return found;
      }
      return end;
    }

    // Every 32nd of `count` entries, and then zeros.
    static ATTND_DEVICE void load(const uint32_t* entries, uint32_t count, uint32_t (&held)[kLoads]) {
      asm("" : "+l"(entries));  // or the compiler works the address out again for each
#pragma unroll
      for (uint32_t i = 0; i < kLoads; ++i) held[i] = i * cuda::kLanes < count ? __ldg(entries + i * cuda::kLanes) : 0;
    }
  };

  static ATTND_DEVICE uint32_t scans() { return blockDim.x / cuda::kLanes; }

  template <typename Turn>
  static ATTND_DEVICE void for_each(uint32_t count, Turn turn) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) turn(i);
    __syncthreads();
  }

  template <typename Turn>
  static ATTND_DEVICE void for_each_scan(uint32_t count, Turn turn) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x / cuda::kLanes; i < count; i += scans()) turn(i, Lanes{});
    __syncthreads();
  }

  template <typename Turn>
  static ATTND_DEVICE bool any_of(uint32_t count, Turn turn) {
    bool any = false;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) any |= turn(i);
    return __syncthreads_or(any);
  }

  template <typename Term>
  static ATTND_DEVICE uint32_t prefix_sums(uint32_t count, uint32_t* sums, Term term) {
    uint32_t total = 0;
#pragma unroll 1
    for (uint32_t first = 0; first <= count; first += blockDim.x) {
      const uint32_t i = first + threadIdx.x;
      const uint32_t own = i < count ? term(i) : 0;
      uint32_t in_warp = own;
      for (uint32_t step = 1; step < cuda::kLanes; step *= 2) {
        const uint32_t below = __shfl_up_sync(cuda::kAllLanes, in_warp, step);
        if (Lanes::lane() >= step) in_warp += below;
      }
      const uint32_t of_a_warp = exchange(in_warp);
      const uint32_t before = __reduce_add_sync(cuda::kAllLanes, is_earlier_warp() ? of_a_warp : 0);
      if (i <= count) sums[i] = total + before + in_warp - own;
      total += __reduce_add_sync(cuda::kAllLanes, of_a_warp);
      __syncthreads();
    }
    return total;
  }

  template <typename Joins>
  static ATTND_DEVICE bool find_runs(uint32_t count, uint32_t* firsts, Joins joins) {
    bool any = false;
    uint32_t latest = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += blockDim.x) {
      const uint32_t i = first + threadIdx.x;
      const bool does_join = i > 0 && i < count && joins(i);
      const uint32_t starters = __ballot_sync(cuda::kAllLanes, !does_join) << (cuda::kLanes - 1 - Lanes::lane());
      const uint32_t in_warp = starters != 0 ? i - __clz(starters) : 0;
      const uint32_t of_a_warp = exchange(in_warp);
      const uint32_t before = __reduce_max_sync(cuda::kAllLanes, is_earlier_warp() ? of_a_warp : 0);
      if (i < count) firsts[i] = max(max(latest, before), in_warp);
      latest = max(latest, __reduce_max_sync(cuda::kAllLanes, of_a_warp));
      any |= __syncthreads_or(does_join);
    }
    return any;
  }

  // A bitonic sort in which every comparison puts the lesser key first, so that missing keys count as the greatest.
  template <typename Key>
  static ATTND_DEVICE void sort(Key* keys, uint32_t count) {
    // Only the warps that have pairs to compare take part.
    const uint32_t pairs = std::bit_ceil(count) / 2;
    const uint32_t threads = min(max(pairs, cuda::kLanes), blockDim.x);
    for (uint32_t size = 2; threadIdx.x < threads && size / 2 < count; size *= 2) {
      for (uint32_t step = size / 2; step > 0; step /= 2) {
#pragma unroll 1
        for (uint32_t pair = threadIdx.x; pair < pairs; pair += threads) {
          const uint32_t i = 2 * pair - (pair & (step - 1));
          const uint32_t other = i ^ (2 * step == size ? size - 1 : step);
          if (other >= count) continue;
          const Key first = keys[i];
          const Key second = keys[other];
          if (second < first) keys[i] = second, keys[other] = first;
        }
        asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
      }
    }
    __syncthreads();
  }

  // Left to itself, the compiler stores some members a byte at a time.
  template <typename T>
  static ATTND_DEVICE void store(T& to, const T& value) {
    uint4 chunks[sizeof(T) / sizeof(uint4)];
    memcpy(chunks, &value, sizeof chunks);
#pragma unroll
    for (uint32_t i = 0; i < sizeof(T) / sizeof(uint4); ++i) __stcg(reinterpret_cast<uint4*>(&to) + i, chunks[i]);
  }

  static ATTND_DEVICE uint32_t add(uint32_t& word, uint32_t more) { return atomicAdd(&word, more); }
  static ATTND_DEVICE uint32_t raise(uint32_t& word, uint32_t least) { return atomicMax(&word, least); }
  static ATTND_DEVICE uint32_t lower(uint32_t& word, uint32_t most) { return atomicMin(&word, most); }
  static ATTND_DEVICE uint32_t set_bits(uint32_t& word, uint32_t bits) { return atomicOr(&word, bits); }
  static ATTND_DEVICE uint32_t replace(uint32_t& word, uint32_t expected, uint32_t value) {
    return atomicCAS(&word, expected, value);
  }

 private:
  // Gives lane i the value of warp i's last lane, or 0 if there is no such warp.
  static ATTND_DEVICE uint32_t exchange(uint32_t value) {
    __shared__ uint32_t by_warp[cuda::kLanes];
    if (Lanes::lane() == cuda::kLanes - 1) by_warp[threadIdx.x / cuda::kLanes] = value;
    __syncthreads();
    return Lanes::lane() < scans() ? by_warp[Lanes::lane()] : 0;
  }

  static ATTND_DEVICE bool is_earlier_warp() { return Lanes::lane() < threadIdx.x / cuda::kLanes; }
};

}  // namespace attnd::ops
