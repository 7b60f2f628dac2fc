// What lets one function serve host and device code with the same bits.
#pragma once

#ifdef __CUDACC__
#define MOEFUSE_HD __host__ __device__ __forceinline__
#else
#define MOEFUSE_HD inline
#endif

namespace moefuse::formats {

// A product that the GPU compiler may not fuse into a following sum.
MOEFUSE_HD float multiply(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// A correctly rounded quotient, whatever the compiler's flags.
MOEFUSE_HD float divide(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdiv_rn(a, b);
#else
  return a / b;
#endif
}

// `value`, or `floor` if that is larger or `value` is NaN. Unlike fmax, the host compiler inlines it.
MOEFUSE_HD float at_least(float value, float floor) { return value > floor ? value : floor; }

MOEFUSE_HD constexpr int smaller(int a, int b) { return a < b ? a : b; }

template <class Int>
MOEFUSE_HD constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace moefuse::formats
