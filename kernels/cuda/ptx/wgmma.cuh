// The tensor cores' warpgroup product: D (64 x N, F32) += A (64 x 16) B (16 x N).
//
// Each warp has 16 rows of D. Of every 8 columns, a thread's registers hold, in order, columns 2 * (lane % 4) and the
// next in row lane / 4, and then the same two in row lane / 4 + 8. A from registers is laid out likewise, in pairs.
#pragma once

#include "attnd/kernels/abi/dtype.h"
#include "attnd/kernels/cuda/ptx/thread.cuh"

namespace attnd::cuda {

// Describes vectors in shared memory that are laid out by abi::swizzled_offset.
class Descriptor {
 public:
  ATTND_DEVICE Descriptor(const void* tile, uint32_t vector_bytes)
      : low_(shared_address(tile) / 16 | kColumnBlockBytes / 16 << 16), high_(8 * vector_bytes / 16 | kSwizzle128) {}

  ATTND_DEVICE uint64_t at(uint32_t offset) const { return uint64_t{high_} << 32 | (low_ + offset / 16); }

 private:
  static constexpr uint32_t kColumnBlockBytes = 1024;
  static constexpr uint32_t kSwizzle128 = 1U << 30;

  uint32_t low_;
  uint32_t high_;
};

ATTND_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
ATTND_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <uint32_t kLeftRunning>
ATTND_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeftRunning) : "memory");
}

// Keeps the compiler from moving uses of registers across the start or the end of a product that has them.
template <uint32_t kCount>
ATTND_DEVICE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (uint32_t i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <uint32_t kCount>
ATTND_DEVICE void pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (uint32_t i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// PTX wants every register named, and the types spelt in the instruction.
// clang-format off
#define ATTND_D4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define ATTND_D16(i) ATTND_D4(i), ATTND_D4((i) + 4), ATTND_D4((i) + 8), ATTND_D4((i) + 12)
#define ATTND_D32 ATTND_D16(0), ATTND_D16(16)
#define ATTND_D64 ATTND_D32, ATTND_D16(32), ATTND_D16(48)
#define ATTND_NAMES16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define ATTND_NAMES32 ATTND_NAMES16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define ATTND_NAMES64 ATTND_NAMES32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define ATTND_WGMMA(shape, ...)                                                   \
  if constexpr (kType == DType::kBF16) {                                          \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " __VA_ARGS__); \
  } else {                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " __VA_ARGS__);   \
  }

// The vectors at `a` are A's rows, and those at `b` are B's columns. Without kAdd, D's old value is dropped.
template <DType kType, uint32_t kN, bool kAdd>
ATTND_DEVICE void multiply_by_columns(float* d, uint64_t a, uint64_t b) {
  static_assert(kN == 32 || kN == 64 || kN == 128);
  if constexpr (kN == 32) {
    ATTND_WGMMA("m64n32k16", "{" ATTND_NAMES16 "}, %16, %17, %18, 1, 1, 0, 0;"
                : ATTND_D16(0) : "l"(a), "l"(b), "n"(int{kAdd}))
  } else if constexpr (kN == 64) {
    ATTND_WGMMA("m64n64k16", "{" ATTND_NAMES32 "}, %32, %33, %34, 1, 1, 0, 0;"
                : ATTND_D32 : "l"(a), "l"(b), "n"(int{kAdd}))
  } else {
    ATTND_WGMMA("m64n128k16", "{" ATTND_NAMES64 "}, %64, %65, %66, 1, 1, 0, 0;"
                : ATTND_D64 : "l"(a), "l"(b), "n"(int{kAdd}))
  }
}

// A is in four registers, and the vectors at `b` are B's rows.
template <DType kType, uint32_t kN>
ATTND_DEVICE void multiply_by_rows(float* d, const uint32_t* a, uint64_t b) {
  static_assert(kN == 64 || kN == 128);
  if constexpr (kN == 64) {
    ATTND_WGMMA("m64n64k16", "{" ATTND_NAMES32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
                : ATTND_D32 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  } else {
    ATTND_WGMMA("m64n128k16", "{" ATTND_NAMES64 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                : ATTND_D64 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  }
}
// clang-format on

}  // namespace attnd::cuda
