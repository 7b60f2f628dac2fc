// Builds a codec's kernels. Only the source files in codecs/ include it.
#pragma once

#include "cuda/experts/experts_kernel.cuh"
#include "cuda/experts/kernels.hpp"
#include "cuda/experts/pack_kernel.cuh"

namespace moefuse::cuda {

template <class Codec>
ExpertsKernel experts_kernel_of() {
  constexpr int kBlocks = Codec::kPaired ? 2 : 1;
  static_assert(kBlocks * (sizeof(SharedMemory<Codec>) + 1024) <= 228 << 10, "more shared memory than Hopper has");
  return {.function = experts_kernel<Codec>,
          .threads = kKernelThreads,
          .shared_bytes = sizeof(SharedMemory<Codec>),
          .max_width = StageLayout<Codec>::kMaxWidth,
          .blocks_per_multiprocessor = kBlocks};
}

template <class Codec>
const BankKernels& kernels_of() {
  static const BankKernels kKernels = [] {
    BankKernels kernels{.shape = {.unit_cols = Codec::kUnitCols, .unit_bytes = Codec::kUnitBytes},
                        .whole = experts_kernel_of<Codec>(),
                        .pack = pack_kernel<Codec>};
    if constexpr (Codec::kGainsFromPairing) kernels.paired = experts_kernel_of<Paired<Codec>>();
    return kernels;
  }();
  return kKernels;
}

}  // namespace moefuse::cuda
