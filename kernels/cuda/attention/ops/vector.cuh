// One head of one token, spread over a warp: each lane has four dimensions in every 128.
#pragma once

#include "attnd/kernels/cuda/attention/ops/formats.cuh"

namespace attnd::cuda {

template <uint32_t kDim>
struct Vector {
  static constexpr uint32_t kQuads = (kDim + 4 * kLanes - 1) / (4 * kLanes);
  static constexpr uint32_t kSize = 4 * kQuads;

  // The dimension of this lane's x[i].
  static ATTND_DEVICE uint32_t dim(uint32_t i) { return (i / 4 * kLanes + lane()) * 4 + i % 4; }

  // The same, as it is stored. Loading is apart from decoding so that several loads can be in flight.
  struct Stored {
    Quad quads[kQuads] = {};

    // Dimensions from `dims` on stay zero.
    template <DType kType>
    ATTND_DEVICE void load(const void* from, uint32_t dims) {
#pragma unroll
      for (uint32_t i = 0; i < kQuads; ++i) {
        const uint32_t first = dim(4 * i);
        if (first < dims) quads[i] = load_quad<kType>(static_cast<const std::byte*>(from) + first * size_of(kType));
      }
    }

    template <DType kType>
    ATTND_DEVICE void store(void* to, uint32_t dims) const {
#pragma unroll
      for (uint32_t i = 0; i < kQuads; ++i) {
        const uint32_t first = dim(4 * i);
        if (first < dims) store_quad<kType>(static_cast<std::byte*>(to) + first * size_of(kType), quads[i]);
      }
    }
  };

  template <DType kType>
  static ATTND_DEVICE Vector decoded(const Stored& stored) {
    Vector vector;
#pragma unroll
    for (uint32_t i = 0; i < kQuads; ++i) decode<kType>(stored.quads[i], vector.x + 4 * i);
    return vector;
  }

  template <DType kType, bool kKeepsNaN = false>
  ATTND_DEVICE Stored encoded() const {
    Stored stored;
#pragma unroll
    for (uint32_t i = 0; i < kQuads; ++i) stored.quads[i] = encode<kType, kKeepsNaN>(x + 4 * i);
    return stored;
  }

  // Writes vector number `index` of a dense tensor.
  template <DType kType, bool kKeepsNaN = false>
  ATTND_DEVICE void write(void* tensor, uint32_t index, uint32_t dims) const {
    encoded<kType, kKeepsNaN>().template store<kType>(
        static_cast<std::byte*>(tensor) + size_t{index} * (dims * size_of(kType)), dims);
  }

  float x[kSize];
};

}  // namespace attnd::cuda
