// Packs checkpoint weights into strips and units, a thread block per strip.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/calls.hpp"
#include "cuda/experts/codecs/codec.cuh"
#include "cuda/experts/ptx.cuh"
#include "formats/strided.hpp"

namespace moefuse::cuda {

inline constexpr int kPackThreads = 4 * kWarpgroupThreads;

struct PackParams {
  MatrixLayout layout;
  Projection projection = kGateUp;
  formats::Matrix sources[2];  // by half: gate and up, or one matrix twice
  formats::Strided biases[2];
  int padding_rows = 0;  // ahead of the sources
  int padding_cols = 0;
  std::byte* packed = nullptr;
  std::int64_t packed_stride = 0;
};

template <class Traits>
MOEFUSE_HD ThreadRows<Traits> thread_rows(const PackParams& params, int expert, int strip, int t) {
  const auto row = [&](int half) { return channel_of(params.layout.gated, strip, t / 4, half) - params.padding_rows; };
  return {.matrix = {&params.sources[0], &params.sources[1]},
          .row = {row(0), row(1)},
          .expert = expert,
          .first_col = -params.padding_cols,
          .top_scale = {1, 1}};
}

// The range of the scales of a row's groups, leaving out groups of zeros: least, greatest. The four threads of a quad
// share the work.
template <class Traits>
MOEFUSE_DEVICE float2 scale_range(const ThreadRows<Traits>& rows, int half, int cols) {
  constexpr std::uint32_t kMagnitude = (1U << (Traits::kCodeBits - 1)) - 1;
  float2 range = {formats::kBf16Max, 0};
  for (int group = lane_index() % 4 * Traits::kGroup; group < cols; group += 4 * Traits::kGroup) {
    int zeros = 0;
    while (zeros < Traits::kGroup && (rows.code(half, group + zeros) & kMagnitude) == 0) ++zeros;
    if (zeros == Traits::kGroup) continue;
    const float scale = rows.scale(half, group);
    range = {fminf(range.x, scale), fmaxf(range.y, scale)};
  }
  for (int distance = 1; distance < 4; distance *= 2) {
    range = {fminf(range.x, __shfl_xor_sync(kAllLanes, range.x, distance)),
             fmaxf(range.y, __shfl_xor_sync(kAllLanes, range.y, distance))};
  }
  return range;
}

// Runs after the headers are written. The block's warpgroups take turns along the strip.
template <class Codec>
__global__ void __launch_bounds__(kPackThreads) pack_kernel(const __grid_constant__ PackParams params) {
  const MatrixLayout& layout = params.layout;
  const int strip = static_cast<int>(blockIdx.x);
  const int expert = static_cast<int>(blockIdx.y);
  const int t = static_cast<int>(threadIdx.x) % kWarpgroupThreads;
  std::byte* packed = params.packed + (expert * params.packed_stride);
  auto rows = thread_rows<typename Codec::Traits>(params, expert, strip, t);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (Codec::kNormalizesRows) {
      const float2 range = scale_range(rows, half, layout.cols);
      rows.top_scale[half] = range.y;
      if (Codec::kMaxFoldedDrop > 0 && range.x * (1 << Codec::kMaxFoldedDrop) < range.y) {
        atomicOr(&element_at<ExpertHeader>(packed, 0).unfoldable[params.projection], 1);
      }
    }
    if (threadIdx.x >= kWarpgroupThreads || t % 4 != 0) continue;
    const int index = row_index(strip, t / 4, half);
    element_at<float>(packed + layout.scales_offset, index) = Codec::row_scale(rows, half);
    if (layout.biases_offset == 0) continue;
    const bool biased = params.biases[half].data != nullptr && rows.holds(half, params.padding_cols);
    element_at<float>(packed + layout.biases_offset, index) =
        biased ? formats::load_float(params.biases[half], expert, rows.row[half]) : 0;
  }

  for (int unit = static_cast<int>(threadIdx.x) / kWarpgroupThreads; unit < layout.units;
       unit += kPackThreads / kWarpgroupThreads) {
    rows.first_col = (unit * Codec::kUnitCols) - params.padding_cols;
    Codec::encode(rows, t,
                  packed + layout.units_offset + (((std::int64_t{strip} * layout.units) + unit) * Codec::kUnitBytes));
  }
}

}  // namespace moefuse::cuda
