// Rounds BF16 rows to a precision's operands. The plan kernel runs it on the input, and the experts kernel on the
// intermediate.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "cuda/experts/pairs.cuh"
#include "cuda/experts/params.hpp"
#include "formats/activation_scales.hpp"

namespace moefuse::cuda {

// Whole warps that work on the same rows, and the barrier that they may meet at.
struct Team {
  int thread;
  int threads;
  int barrier;
};

// What one thread rounds at a time: an NVFP4 group, half an MXFP8 group, or an eighth of an FP8 group.
struct Chunk {
  static constexpr int kValues = 16;
  uint4 halves[2];

  // Past the row's end it holds zeros. The loads skip L1, since other multiprocessors have just written these rows.
  static MOEFUSE_DEVICE Chunk load(const QuantizeJob& job, int row, int index, bool exists) {
    const auto* from = reinterpret_cast<const uint4*>(job.in + (row * job.in_stride)) + (2 * index);
    const int left = exists ? job.cols - (kValues * index) : 0;
    return {{left > 0 ? __ldcg(from) : uint4{}, left > 8 ? __ldcg(from + 1) : uint4{}}};
  }

  // Over kLanes neighbouring threads' chunks, leaving NaN out.
  template <int kLanes>
  [[nodiscard]] MOEFUSE_DEVICE float amax() const {
    const auto* pairs = reinterpret_cast<const __nv_bfloat162*>(halves);
    __nv_bfloat162 top = __habs2(pairs[0]);
#pragma unroll
    for (int i = 1; i < kValues / 2; ++i) top = __hmax2(top, __habs2(pairs[i]));
    float result = fmaxf(fmaxf(__low2float(top), __high2float(top)), 0);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      result = fmaxf(result, __shfl_xor_sync(kAllLanes, result, distance));
    }
    return result;
  }

  template <class Function>
  MOEFUSE_DEVICE void map(float (&values)[kValues], Function function) const {
    unpack_eight<DType::kBF16>(halves[0], values);
    unpack_eight<DType::kBF16>(halves[1], values + 8);
#pragma unroll
    for (float& value : values) value = function(value);
  }
};

MOEFUSE_DEVICE std::uint32_t pack_e4m3(const float* values) {
  return __nv_fp8x4_e4m3(float4{values[0], values[1], values[2], values[3]}).__x;
}

// `position` counts chunks from the start of the job's output, whose rows have no gaps.
MOEFUSE_DEVICE void store_bf16_chunk(const QuantizeJob& job, std::int64_t position, const float* values) {
  auto* to = reinterpret_cast<uint4*>(job.out) + (2 * position);
  to[0] = pack_eight<DType::kBF16>(values);
  to[1] = pack_eight<DType::kBF16>(values + 8);
}

template <Precision kPrecision>
MOEFUSE_DEVICE void round_chunk(const QuantizeJob& job, const Chunk& chunk, int row, std::int64_t position,
                                bool exists) {
  float values[Chunk::kValues];
  if constexpr (kPrecision == Precision::kFP8) {
    constexpr int kLanes = kFp8Group / Chunk::kValues;
    const float scale = formats::fp8_activation_scale(chunk.amax<kLanes>(), job.power_of_two_scales);
    const float inverse = __frcp_rn(scale);
    chunk.map(values, [&](float x) { return x * inverse; });
    if (!exists) return;
    reinterpret_cast<uint4*>(job.out)[position] = {pack_e4m3(values), pack_e4m3(values + 4), pack_e4m3(values + 8),
                                                   pack_e4m3(values + 12)};
    if (lane_index() % kLanes == 0) job.scales[position / kLanes] = scale;
  } else if constexpr (kPrecision == Precision::kMXFP8) {
    const float scale = formats::mxfp8_activation_scale(chunk.amax<2>());
    chunk.map(values, [&](float x) { return formats::mxfp8_operand(x, scale); });
    if (exists) store_bf16_chunk(job, position, values);
  } else {
    if (!exists) return;
    const float row_scale = __ldcg(job.scales + row);
    const float scale = formats::nvfp4_group_scale(chunk.amax<1>(), row_scale);
    chunk.map(values, [&](float x) { return formats::nvfp4_operand(x, scale, row_scale); });
    store_bf16_chunk(job, position, values);
  }
}

// Gives each row the calibrated scale or, if that is 0, one from its own largest value.
MOEFUSE_DEVICE void write_nvfp4_row_scales(const QuantizeJob& job, TokenRange rows, float calibrated, Team team) {
  const int chunks = calibrated == 0 ? ceil_div(job.cols, Chunk::kValues) : 0;
  for (int i = team.thread / kWarpThreads; i < rows.count; i += team.threads / kWarpThreads) {
    float amax = 0;
#pragma unroll 4
    for (int index = lane_index(); index < chunks; index += kWarpThreads) {
      amax = fmaxf(amax, Chunk::load(job, rows.first + i, index, true).amax<1>());
    }
    amax = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(amax)));
    if (lane_index() == 0) job.scales[rows.first + i] = calibrated == 0 ? formats::nvfp4_row_scale(amax) : calibrated;
  }
  sync_threads(team.barrier, team.threads);
}

// Each thread has kInFlight chunks on their way from memory at once.
template <Precision kPrecision, int kInFlight>
MOEFUSE_DEVICE void quantize_rows(const QuantizeJob& job, TokenRange rows, float nvfp4_scale, Team team) {
  if constexpr (kPrecision == Precision::kNVFP4) write_nvfp4_row_scales(job, rows, nvfp4_scale, team);

  const auto per_row = static_cast<std::uint32_t>(round_up(job.cols, kFp8Group) / Chunk::kValues);
  const std::uint32_t total = rows.count * per_row;
  const std::int64_t first_position = std::int64_t{rows.first} * per_row;
  // Exact division by per_row <= 2^11 + 8, for the fewer than 2^20 chunks that callers pass.
  const std::uint32_t reciprocal = (~0U / per_row) + 1;
  const std::uint32_t lane = lane_index();
  for (std::uint32_t first = team.thread; first - lane < total; first += kInFlight * team.threads) {
    Chunk chunks[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const std::uint32_t index = first + (i * team.threads);
      const std::uint32_t row = __umulhi(index, reciprocal);
      chunks[i] = Chunk::load(job, rows.first + static_cast<int>(row), static_cast<int>(index - (row * per_row)),
                              index < total);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const std::uint32_t index = first + (i * team.threads);
      if (index - lane >= total) break;
      round_chunk<kPrecision>(job, chunks[i], rows.first + static_cast<int>(__umulhi(index, reciprocal)),
                              first_position + index, index < total);
    }
  }
}

}  // namespace moefuse::cuda
