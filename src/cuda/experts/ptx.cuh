// The Hopper instructions that the experts kernel synchronizes and copies with, where cuda::ptx has no wrapper or a
// shorter name reads better.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#define MOEFUSE_DEVICE __device__ __forceinline__

#ifdef __CUDA__  // clang, for clang-tidy: its CUDA headers lack this load
template <class T>
__device__ T __ldca(const T* from);  // NOLINT(readability-identifier-naming): CUDA's name
#endif

namespace moefuse::cuda {

namespace ptx = ::cuda::ptx;

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr unsigned kAllLanes = ~0U;

MOEFUSE_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Read afresh each time. The compiler would otherwise compute all that follows from it once, at the kernel's start,
// and hold it in registers that the main loop needs.
MOEFUSE_DEVICE int thread_index() {
  int index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0);
  return index;
}
MOEFUSE_DEVICE int lane_index() { return thread_index() % kWarpThreads; }

// Tells the compiler that all lanes agree, so that what follows from the value stays in uniform registers.
template <class Int>
MOEFUSE_DEVICE auto warp_uniform(Int value) {
  return __shfl_sync(kAllLanes, +value, 0);
}

// Keeps the compiler from moving a register's reads and writes across the fences and waits around it.
MOEFUSE_DEVICE void pin(std::uint32_t& value) { asm volatile("" : "+r"(value)); }
MOEFUSE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)); }
MOEFUSE_DEVICE void pin(const uint4*& pointer) { asm volatile("" : "+l"(pointer)); }
template <int kCount, class T>
MOEFUSE_DEVICE void pin_first(T* values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(values[i]);
}

// Returns `value`, hiding from the compiler what it knows about it.
MOEFUSE_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// True in one lane. Unlike a test of the lane's index, it lets ptxas run the branch on the uniform datapath.
MOEFUSE_DEVICE bool elect_one() {
  int elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

class Barrier {
 public:
  MOEFUSE_DEVICE void init(int arrivals) { ptx::mbarrier_init(&state_, arrivals); }
  MOEFUSE_DEVICE void arrive() { ptx::mbarrier_arrive(&state_); }
  // One arrival for the whole warp, after all that its lanes have done.
  MOEFUSE_DEVICE void arrive_as_warp() {
    __syncwarp();
    if (lane_index() == 0) arrive();
  }
  // Arrives, and holds the phase open until bulk copies have delivered `bytes`.
  MOEFUSE_DEVICE void arrive_expecting(int bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state_, bytes);
  }
  // Arrives once this thread's earlier copy_async calls have landed.
  MOEFUSE_DEVICE void arrive_after_copies() { ptx::cp_async_mbarrier_arrive_noinc(&state_); }
  MOEFUSE_DEVICE void wait(std::uint32_t parity) {
    while (!ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
  }

 private:
  std::uint64_t state_;
};

// bar.sync among `threads` threads. Barrier 0 is __syncthreads.
MOEFUSE_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

MOEFUSE_DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// An L2 policy. Data that is read once should not push out data that will be read again.
MOEFUSE_DEVICE std::uint64_t cache_policy(bool read_once) {
  std::uint64_t policy = 0;
  if (read_once) {  // NOLINT(bugprone-branch-clone): the check does not compare the instructions
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

MOEFUSE_DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier& done, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(policy)
      : "memory");
}

// If `wanted`: copies 16 bytes to shared memory, or with `read` false writes zeros without reading.
MOEFUSE_DEVICE void copy_async_if(bool wanted, std::uint32_t to, const uint4* from, bool read) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16, %3; }" ::"r"(int{wanted}),
      "r"(to), "l"(from), "r"(read ? 16 : 0));
}
MOEFUSE_DEVICE void copy_async(std::uint32_t to, const float* from, bool read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(read ? 4 : 0));
}

// A predicated store to global memory. Given an `if`, the compiler would branch around the value's whole computation,
// and could no longer interleave it with its neighbours'.
#define MOEFUSE_STORE_IF(instruction) "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." instruction "; }"
MOEFUSE_DEVICE void store_if(bool condition, void* to, std::uint16_t value) {
  asm volatile(MOEFUSE_STORE_IF("b16 [%1], %2")::"r"(int{condition}), "l"(to), "h"(value));
}
MOEFUSE_DEVICE void store_if(bool condition, void* to, std::uint32_t value) {
  asm volatile(MOEFUSE_STORE_IF("b32 [%1], %2")::"r"(int{condition}), "l"(to), "r"(value));
}
MOEFUSE_DEVICE void store_if(bool condition, void* to, uint2 value) {
  asm volatile(MOEFUSE_STORE_IF("v2.b32 [%1], {%2, %3}")::"r"(int{condition}), "l"(to), "r"(value.x), "r"(value.y));
}

// Moves registers between the warpgroups of a block. Every thread of a warpgroup must call it.
template <int kRegisters>
MOEFUSE_DEVICE void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
MOEFUSE_DEVICE void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace moefuse::cuda
