// Builds a codec's kernels. Only the source files in codecs/ include it.
#pragma once

#include "cuda/experts/experts_kernel.cuh"
#include "cuda/experts/kernels.hpp"
#include "cuda/experts/pack_kernel.cuh"

namespace moefuse::cuda {

template <class Codec>
const BankKernels& kernels_of() {
  static_assert(sizeof(SharedMemory<Codec>) <= 227 << 10, "more shared memory than Hopper gives a block");
  static const BankKernels kKernels{
      .shape = {.unit_cols = Codec::kUnitCols, .unit_bytes = Codec::kUnitBytes, .max_width = StageLayout<Codec>::kMaxWidth},
      .shared_bytes = sizeof(SharedMemory<Codec>),
      .threads = kKernelThreads,
      .experts = experts_kernel<Codec>,
      .pack = pack_kernel<Codec>};
  return kKernels;
}

}  // namespace moefuse::cuda
