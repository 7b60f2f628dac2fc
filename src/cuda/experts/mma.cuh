// A warp's own matrix product: a quarter of a unit's rows times one token.
#pragma once

#include <cstdint>

#include "cuda/experts/codecs/codec.cuh"
#include "cuda/experts/ptx.cuh"

namespace moefuse::cuda {

// A token's 128 bytes of one unit, as the second operand of each step, in all eight of its columns.
struct TokenFragments {
  std::uint32_t steps[kUnitSteps][2];

  // Each group of eight lanes names one run of 16 bytes, eight times over.
  MOEFUSE_DEVICE TokenFragments(std::uint32_t address, int lane) {
#pragma unroll
    for (int step = 0; step < kUnitSteps; step += 2) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(steps[step][0]), "=r"(steps[step][1]), "=r"(steps[step + 1][0]), "=r"(steps[step + 1][1])
                   : "r"(address + (32 * step) + (lane / 8 * 16)));
    }
  }
};

#define MOEFUSE_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)               \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(token[0]), "r"(token[1]))

// The weights have wgmma's layout. sums.x and sums.z are those of the thread's two rows.
template <DType kType>
MOEFUSE_DEVICE void mma(float4& sums, const std::uint32_t (&weights)[4], const std::uint32_t (&token)[2]) {
  if constexpr (kType == DType::kBF16) MOEFUSE_MMA("m16n8k16", "bf16");
  if constexpr (kType == DType::kF16) MOEFUSE_MMA("m16n8k16", "f16");
  if constexpr (kType == DType::kE4M3) MOEFUSE_MMA("m16n8k32", "e4m3");
}

}  // namespace moefuse::cuda
