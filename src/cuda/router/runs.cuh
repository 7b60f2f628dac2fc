// How a warp shares out one token's experts, and reads their logits and biases.
//
// Each lane has a run of consecutive experts, so a lower lane has lower experts. Where groups compete, a run lies in
// one group, and dropping a group is dropping its lanes.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "core/routing.hpp"
#include "cuda/router/instructions.cuh"

namespace moefuse::cuda::router {

inline constexpr int kQuad = 4;  // floats in one load

__device__ __forceinline__ int lane_id() { return static_cast<int>(threadIdx.x) % kLanes; }

struct Run {
  int first;
  int count;
};

// The same for every batch, so that sums over a token's experts have one order.
struct Runs {
  int groups;  // that have lanes of their own: 1 if none compete, or if there are more than lanes
  int group_size;
  int lanes_log2;  // of a group
  int length;      // whole quads; a group's last runs may be shorter, or empty

  static Runs of(const backend::RouteCall& call) {
    const RouterConfig& config = call.config;
    const int groups = config.top_groups < config.groups && config.groups <= kLanes ? config.groups : 1;
    const int group_size = call.experts / groups;
    const int lanes_log2 = std::countr_zero(std::bit_floor(static_cast<unsigned>(kLanes / groups)));
    return {.groups = groups,
            .group_size = group_size,
            .lanes_log2 = lanes_log2,
            .length = formats::ceil_div(group_size, kQuad << lanes_log2) * kQuad};
  }

  [[nodiscard]] __device__ int own_group() const { return lane_id() >> lanes_log2; }
  [[nodiscard]] __device__ int lane_in_group() const { return lane_id() - (own_group() << lanes_log2); }

  [[nodiscard]] __device__ Run own() const {
    const int offset = lane_in_group() * length;
    return {.first = (own_group() * group_size) + offset,
            .count = own_group() < groups ? max(min(group_size - offset, length), 0) : 0};
  }
};

// The part of a run that a lane has in registers.
template <class T, int kSize>
struct Batch {
  T values[kSize];
};

// A reader's read() gives the first kBatch elements of a run, and -infinity past its end.

// For F32 rows in which every run is whole, aligned quads.
template <int kQuads>
struct QuadReader {
  static constexpr int kBatch = kQuads * kQuad;

  __device__ static float element(const backend::Strided& rows, std::int64_t row, int col) {
    return static_cast<const float*>(rows.data)[(row * rows.row_stride) + col];
  }

  __device__ __forceinline__ static Batch<float, kBatch> read(const backend::Strided& rows, std::int64_t row, Run run) {
    constexpr float kAbsent = -std::numeric_limits<float>::infinity();
    const float* first = static_cast<const float*>(rows.data) + (row * rows.row_stride) + run.first;
    Batch<float, kBatch> batch;
#pragma unroll
    for (int i = 0; i < kBatch; i += kQuad) {
      float4 quad{kAbsent, kAbsent, kAbsent, kAbsent};
      if (i < run.count) quad = *reinterpret_cast<const float4*>(first + i);
      memcpy(&batch.values[i], &quad, sizeof(quad));
    }
    return batch;
  }
};

// For any type and strides.
struct ElementReader {
  static constexpr int kBatch = 2 * kQuad;

  __device__ static float element(const backend::Strided& rows, std::int64_t row, int col) {
    return formats::load_float(rows, 0, row, col);
  }

  // With the type a constant in each branch, the loads go out together.
  __device__ __forceinline__ static Batch<float, kBatch> read(const backend::Strided& rows, std::int64_t row, Run run) {
    switch (rows.dtype) {
      case DType::kBF16: return read_as<DType::kBF16>(rows, row, run);
      case DType::kF16: return read_as<DType::kF16>(rows, row, run);
      default: return read_as<DType::kF32>(rows, row, run);
    }
  }

 private:
  template <DType kType>
  __device__ __forceinline__ static Batch<float, kBatch> read_as(const backend::Strided& rows, std::int64_t row,
                                                                 Run run) {
    Batch<float, kBatch> batch;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int col = i < run.count ? run.first + i : 0;
      const float value = formats::load_float(rows.data, kType, formats::offset_of(rows, 0, row, col));
      batch.values[i] = i < run.count ? value : -std::numeric_limits<float>::infinity();
    }
    return batch;
  }
};

}  // namespace moefuse::cuda::router
