// Two 16-bit floats in a word.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "cuda/experts/ptx.cuh"
#include "moefuse/tensor.hpp"

namespace moefuse::cuda {

template <DType kType>
MOEFUSE_DEVICE std::uint32_t pack_pair(float low, float high) {
  if constexpr (kType == DType::kF16) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

template <DType kType>
MOEFUSE_DEVICE float2 unpack_pair(std::uint32_t word) {
  if constexpr (kType == DType::kF16) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF'0000)};
  }
}

template <DType kType>
MOEFUSE_DEVICE uint4 pack_eight(const float* values) {
  return {pack_pair<kType>(values[0], values[1]), pack_pair<kType>(values[2], values[3]),
          pack_pair<kType>(values[4], values[5]), pack_pair<kType>(values[6], values[7])};
}

template <DType kType>
MOEFUSE_DEVICE void unpack_eight(const uint4& packed, float* values) {
  const std::uint32_t words[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float2 pair = unpack_pair<kType>(words[i / 2]);
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
}

}  // namespace moefuse::cuda
