// Rounds BF16 rows to a precision's operands. The plan kernel runs it on the input, and the experts kernel on the
// intermediate.
#pragma once

#include <cuda_fp8.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/experts/pairs.cuh"
#include "cuda/experts/params.hpp"
#include "formats/activation_scales.hpp"

namespace moefuse::cuda {

// A power of two of threads, in whole warps, that work on the same rows.
template <int kCount, int kLongestRow>
struct Team {
  static constexpr int kThreads = kCount;
  static constexpr int kMaxCols = kLongestRow;
  int thread;
  int barrier;     // for sync_threads
  float* scratch;  // in shared memory, one per warp
};

// What one thread rounds at a time: an NVFP4 group, or half an MXFP8 group.
struct Chunk {
  static constexpr int kValues = 16;
  uint4 halves[2];

  // Past `cols` it holds zeros.
  static MOEFUSE_DEVICE Chunk load(const std::byte* row, int cols, int index) {
    const auto* from = reinterpret_cast<const uint4*>(row) + (2 * index);
    const int left = cols - (kValues * index);
    return {{left > 0 ? __ldca(from) : uint4{}, left > 8 ? __ldca(from + 1) : uint4{}}};
  }

  // Leaves NaN out.
  [[nodiscard]] MOEFUSE_DEVICE __nv_bfloat162 raise(__nv_bfloat162 top) const {
    const auto* pairs = reinterpret_cast<const __nv_bfloat162*>(halves);
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) top = __hmax2(top, __habs2(pairs[i]));
    return top;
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

MOEFUSE_DEVICE float larger_half(__nv_bfloat162 pair) { return fmaxf(__low2float(pair), __high2float(pair)); }

// Chunk `index` of an output row of kBytes a value.
template <int kBytes>
MOEFUSE_DEVICE uint4* output_chunk(const QuantizeJob& job, int row, int index) {
  const std::int64_t first = std::int64_t{row} * round_up(job.cols, kQuantizedRowStep) / Chunk::kValues;
  return reinterpret_cast<uint4*>(job.out) + (kBytes * (first + index));
}

MOEFUSE_DEVICE void store_bf16_chunk(const QuantizeJob& job, int row, int index, const float* values) {
  uint4* to = output_chunk<2>(job, row, index);
  to[0] = pack_eight<DType::kBF16>(values);
  to[1] = pack_eight<DType::kBF16>(values + 8);
}

// A power of two of neighbouring threads share a row, and have all of it at hand while they agree on its
// scale. Few rows are spread thinly, to finish soon; many are packed densely, to have many loads in flight.
template <Precision kPrecision, class Team>
class RowQuantizer {
 public:
  // `calibrated(row)` is NVFP4's calibrated scale, or 0.
  template <class Calibrated>
  static MOEFUSE_DEVICE void run(const QuantizeJob& job, TokenRange rows, Calibrated calibrated, Team team) {
    const int chunks = ceil_div(job.cols, Chunk::kValues);
    const int spread = std::min(log2_ceil(chunks), log2_ceil(Team::kThreads) - log2_ceil(rows.count));
    const int shift = std::max({log2_ceil(ceil_div(chunks, kHeld)), spread, 1});
    for (int first = 0; first < rows.count; first += Team::kThreads >> shift) {
      const int own = first + (team.thread >> shift);
      const float nvfp4_scale = kPrecision == Precision::kNVFP4 && own < rows.count ? calibrated(rows.first + own) : 0;
      RowQuantizer(job, team, 1 << shift, rows.first + own, own < rows.count).round_row(nvfp4_scale);
    }
  }

 private:
  static constexpr int kHeld = ceil_div(Team::kMaxCols / Chunk::kValues, Team::kThreads);  // chunks a thread, at most

  static MOEFUSE_DEVICE int log2_ceil(int value) { return 32 - __clz(value - 1); }

  MOEFUSE_DEVICE RowQuantizer(const QuantizeJob& job, Team team, int lanes, int row, bool exists)
      : job_(job),
        team_(team),
        lanes_(lanes),
        lane_(team.thread & (lanes - 1)),
        row_(row),
        cols_(exists ? job.cols : 0),
        in_(job.in + (row * job.in_stride)) {}

  [[nodiscard]] MOEFUSE_DEVICE bool any_lane_holds(int i) const { return i * lanes_ * Chunk::kValues < job_.cols; }
  [[nodiscard]] MOEFUSE_DEVICE int index(int i) const { return lane_ + (i * lanes_); }
  [[nodiscard]] MOEFUSE_DEVICE bool holds(int i) const { return index(i) * Chunk::kValues < cols_; }

  MOEFUSE_DEVICE void round_row(float nvfp4_scale) const {
    if constexpr (kPrecision == Precision::kFP8) {
      Chunk chunks[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) chunks[i] = Chunk::load(in_, cols_, index(i));
      __nv_bfloat162 top = {};
#pragma unroll
      for (int i = 0; i < kHeld && any_lane_holds(i); ++i) top = chunks[i].raise(top);
      const float scale = formats::fp8_activation_scale(row_max(larger_half(top)), job_.power_of_two_scales);
      write_scale(scale);
      write_fp8(chunks, __frcp_rn(scale));
    } else {
      // Rounding by groups is too long to unroll, so it reads the chunks again, from L1.
      __nv_bfloat162 top = {};
#pragma unroll 4
      for (int i = 0; any_lane_holds(i); ++i) top = Chunk::load(in_, cols_, index(i)).raise(top);
      const float amax = row_max(larger_half(top));
      const float scale = nvfp4_scale == 0 ? formats::nvfp4_row_scale(amax) : nvfp4_scale;
      write_scale(kPrecision == Precision::kNVFP4 ? scale : 1);
      write_groups(scale);
    }
  }

  MOEFUSE_DEVICE void write_scale(float scale) const {
    if (lane_ == 0 && cols_ > 0) job_.scales[row_] = scale;
  }

  [[nodiscard]] MOEFUSE_DEVICE float row_max(float own) const {
#pragma unroll
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      if (distance < lanes_) own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, distance));
    }
    if (lanes_ <= kWarpThreads) return own;
    team_.scratch[team_.thread / kWarpThreads] = own;
    sync_threads(team_.barrier, Team::kThreads);
    own = team_.scratch[((team_.thread - lane_) / kWarpThreads) + (lane_index() & ((lanes_ / kWarpThreads) - 1))];
    sync_threads(team_.barrier, Team::kThreads);  // before the next row's maxima overwrite these
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(own)));
  }

  MOEFUSE_DEVICE void write_fp8(const Chunk (&chunks)[kHeld], float inverse) const {
    uint4* out = output_chunk<1>(job_, row_, 0);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (!holds(i)) break;
      float values[Chunk::kValues];
      chunks[i].map(values, [&](float x) { return x * inverse; });
      out[index(i)] = {pack_e4m3(values), pack_e4m3(values + 4), pack_e4m3(values + 8), pack_e4m3(values + 12)};
    }
  }

  MOEFUSE_DEVICE void write_groups(float row_scale) const {
#pragma unroll 1
    for (int i = 0; any_lane_holds(i); ++i) {
      const Chunk chunk = Chunk::load(in_, cols_, index(i));
      const float amax = larger_half(chunk.raise({}));
      float values[Chunk::kValues];
      if constexpr (kPrecision == Precision::kMXFP8) {
        const float scale = formats::mxfp8_activation_scale(fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, 1)));
        chunk.map(values, [&](float x) { return formats::mxfp8_operand(x, scale); });
      } else {
        const float scale = formats::nvfp4_group_scale(amax, row_scale);
        chunk.map(values, [&](float x) { return formats::nvfp4_operand(x, scale, row_scale); });
      }
      if (holds(i)) store_bf16_chunk(job_, row_, index(i), values);
    }
  }

  const QuantizeJob& job_;
  Team team_;
  int lanes_;
  int lane_;
  int row_;
  int cols_;  // 0 for a thread with no row
  const std::byte* in_;
};

}  // namespace moefuse::cuda
