// The combine: adds up each token's terms in FP32, in the order of its slots.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/experts/kernels.hpp"
#include "cuda/experts/pairs.cuh"
#include "cuda/runtime.hpp"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kValues = 8;  // per thread: 16 bytes of a row
constexpr int kRowsInFlight = 8;

using Values = float[kValues];

MOEFUSE_DEVICE void add_row(const backend::Rows& add, std::int64_t offset, Values& sum) {
  alignas(16) Values values;
  if (add.dtype == DType::kF32) {
    const auto* from = reinterpret_cast<const float4*>(static_cast<const float*>(add.data) + offset);
    reinterpret_cast<float4*>(values)[0] = from[0];
    reinterpret_cast<float4*>(values)[1] = from[1];
  } else {
    const uint4 packed = *reinterpret_cast<const uint4*>(static_cast<const std::uint16_t*>(add.data) + offset);
    add.dtype == DType::kF16 ? unpack_eight<DType::kF16>(packed, values) : unpack_eight<DType::kBF16>(packed, values);
  }
#pragma unroll
  for (int i = 0; i < kValues; ++i) sum[i] += values[i];
}

template <DType kType>
MOEFUSE_DEVICE void store_row(const backend::MutableRows& out, std::int64_t offset, const Values& sum) {
  if (out.dtype == DType::kF32) {
    auto* to = reinterpret_cast<float4*>(static_cast<float*>(out.data) + offset);
    to[0] = {sum[0], sum[1], sum[2], sum[3]};
    to[1] = {sum[4], sum[5], sum[6], sum[7]};
  } else {
    *reinterpret_cast<uint4*>(static_cast<std::uint16_t*>(out.data) + offset) = pack_eight<kType>(sum);
  }
}

template <DType kType>
MOEFUSE_DEVICE void sum_terms(const CombineParams& params, const Term* terms, int count, int col, Values& sum) {
  for (int first = 0; first < count; first += kRowsInFlight) {
    uint4 rows[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const std::int64_t row = terms[std::min(first + i, count - 1)].row;
      if (first + i < count) rows[i] = __ldcs(reinterpret_cast<const uint4*>(params.rows + (row * params.cols) + col));
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (first + i >= count) break;
      Values values;
      unpack_eight<kType>(rows[i], values);
#pragma unroll
      for (int n = 0; n < kValues; ++n) sum[n] = fmaf(terms[first + i].weight, values[n], sum[n]);
    }
  }
}

// The first warp lists the token's terms that some bank holds, keeping their order.
MOEFUSE_DEVICE int list_live_terms(const CombineParams& params, Term* live) {
  const Term* terms = params.terms + (std::int64_t{blockIdx.x} * params.terms_per_token);
  int count = 0;
  for (int slot = lane_index(); slot - lane_index() < params.terms_per_token; slot += kWarpThreads) {
    Term term{.row = -1, .weight = 0};
    if (slot < params.terms_per_token) term = std::bit_cast<Term>(__ldcg(reinterpret_cast<const int2*>(terms + slot)));
    const unsigned holders = __ballot_sync(kAllLanes, term.row >= 0);
    if (term.row >= 0) live[count + __popc(holders & ((1U << lane_index()) - 1))] = term;
    count += __popc(holders);
  }
  return count;
}

// A block per token, or gridDim.y of them when tokens are few.
template <DType kType>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ CombineParams params) {
  __shared__ Term terms[kMaxTopK + kMaxBanks];
  __shared__ int count;
  cudaTriggerProgrammaticLaunchCompletion();
  // The experts kernels let this one start only after the plan is complete, so the terms need not wait for them.
  if (threadIdx.x < kWarpThreads) {
    const int live = list_live_terms(params, terms);
    if (threadIdx.x == 0) count = live;
  }
  __syncthreads();
  cudaGridDependencySynchronize();

  const std::int64_t token = blockIdx.x;
  const int step = static_cast<int>(gridDim.y) * kThreads * kValues;
  for (int col = static_cast<int>((blockIdx.y * kThreads) + threadIdx.x) * kValues; col < params.cols; col += step) {
    Values sum = {};
    sum_terms<kType>(params, terms, count, col, sum);
    if (params.add.data != nullptr) add_row(params.add, (token * params.add.stride) + col, sum);
    store_row<kType>(params.out, (token * params.out.stride) + col, sum);
  }
}

}  // namespace

void launch_combine(const CombineParams& params, int multiprocessors, Stream stream) {
  constexpr int kBlocksPerMultiprocessor = 32;
  const int pieces = std::min(ceil_div(kBlocksPerMultiprocessor * multiprocessors, params.tokens),
                              ceil_div(params.cols, kThreads * kValues));
  launch(params.row_type == DType::kF16 ? combine_kernel<DType::kF16> : combine_kernel<DType::kBF16>,
         {.blocks = dim3(params.tokens, pieces), .threads = kThreads, .dependent = true}, stream, params);
}

}  // namespace moefuse::cuda
