// The PTX instructions that the router needs. All are from sm_80.
#pragma once

#include <cstddef>
#include <cstdint>

#include "moefuse/tensor.hpp"

namespace moefuse::cuda::router {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = ~0U;

// sum += a b, in which lane 4 g + t holds parts of rows g (a.x, a.z) and g + 8 (a.y, a.w) of a, a part of column g
// of b, and columns 2 t and 2 t + 1 of rows g (x, y) and g + 8 (z, w) of the sum.
// BF16 and F16 take mma.m16n8k16. F32 takes mma.m16n8k8 on TF32, which ignores each operand's low 13 bits.
template <DType kType>
__device__ __forceinline__ void mma(float4& sum, uint4 a, uint2 b) {
#define MOEFUSE_MMA(form)                                                                         \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)                                        \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (kType == DType::kBF16) MOEFUSE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  if constexpr (kType == DType::kF16) MOEFUSE_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  if constexpr (kType == DType::kF32) MOEFUSE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#undef MOEFUSE_MMA
}

// One instruction each, good to about two ulps. They flush subnormals to zero.
__device__ __forceinline__ float ex2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float sqrt_approx(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Copies 16 bytes to shared memory, or writes zeros there and reads nothing.
__device__ __forceinline__ void cp_async(uint4* shared, const void* global, bool read) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global), "r"(read ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// The block's threads ask L2 for a range. That is safe while an earlier kernel may still write it, as a load is not:
// every write goes through L2.
__device__ __forceinline__ void prefetch_to_l2(const void* data, int bytes) {
  constexpr int kSectorPair = 64;
  for (int at = static_cast<int>(threadIdx.x) * kSectorPair; at < bytes;
       at += static_cast<int>(blockDim.x) * kSectorPair) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const std::byte*>(data) + at));
  }
}

}  // namespace moefuse::cuda::router
