// The scores by which experts are chosen. All experts need one, so these take a third of the instructions of
// routing::score_of, which the weights of the chosen few come from. They are within 4e-7 of it, for scores up to 1.
#pragma once

#include <cstdint>
#include <numbers>

#include "core/routing.hpp"
#include "cuda/router/instructions.cuh"

namespace moefuse::cuda::router {

__device__ __forceinline__ float quick_exp(float x) { return ex2_approx(x * std::numbers::log2e_v<float>); }

// softplus(x) = max(x, 0) + log(1 + t) for t = exp(-|x|), and that logarithm is 2 atanh(z) for z = t / (2 + t) <= 1/3.
// The series keeps its relative error for tiny t, as the square root needs and the hardware's logarithm does not.
__device__ __forceinline__ float quick_softplus(float x) {
  constexpr int kLastPower = 13;
  const float t = quick_exp(-fabsf(x));
  const float z = t * rcp_approx(2 + t);
  float series = 2.0F / kLastPower;
#pragma unroll
  for (int power = kLastPower - 2; power > 0; power -= 2) series = (series * (z * z)) + (2 / static_cast<float>(power));
  return fmaxf(x, 0) + (z * series);
}

template <Scoring kScoring>
__device__ __forceinline__ float quick_score(float logit, routing::SoftmaxTerms softmax) {
  if constexpr (kScoring == Scoring::kSoftmax) return quick_exp(logit - softmax.largest) * rcp_approx(softmax.sum);
  if constexpr (kScoring == Scoring::kSigmoid) return rcp_approx(1 + quick_exp(-logit));
  return sqrt_approx(quick_softplus(logit));
}

// routing::rank_of(a + b), unless both are -0. A GPU's sums have only one NaN, 0x7FFFFFFF, which ranks first as it is.
__device__ __forceinline__ routing::Rank rank_of_sum(float a, float b) {
  const std::uint32_t bits = formats::bits_of(a + b);
  return bits ^ (static_cast<std::uint32_t>(static_cast<std::int32_t>(bits) >> 31) | 0x8000'0000U);
}

}  // namespace moefuse::cuda::router
