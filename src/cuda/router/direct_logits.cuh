// Logits for few tokens. Each warp sums one range of H for the whole tile, so no two warps share an operand and
// loads go straight to registers.
#pragma once

#include "cuda/router/products.cuh"

namespace moefuse::cuda::router {

template <class Product, int kSize>
struct DirectLogits {
  static constexpr int kTileSize = kSize;
  static constexpr int kGroups = kSize / 8;
  using Step = Operands<Product, kGroups, kGroups>;
  using Weights = typename Product::Weights;
  static constexpr int kWeightVectors = kGroups * sizeof(Weights) / sizeof(uint4);
  // Steps loaded before any is used: as many as fit in the registers that the sums leave.
  static constexpr int kDepth = kWeightVectors >= 8 ? 1 : 16 / kWeightVectors;

  using Shared = TileSums<kSize, kSplits>;

  __device__ static const Shared& sum(const LogitsParams& params, const Tile& tile, Shared& shared) {
    const int warp = static_cast<int>(threadIdx.x) / kLanes;
    const int lane = static_cast<int>(threadIdx.x) % kLanes;
    typename Step::Sums sums{};
    sum_range(params, tile, warp, lane, sums);
    shared.put(warp, 0, 0, sums);
    return shared;
  }

 private:
  __device__ __forceinline__ static void sum_range(const LogitsParams& params, const Tile& tile, int split, int lane,
                                                   typename Step::Sums& sums) {
    // Indexed by runs of 8 columns.
    const uint4* tokens[kGroups];
    const Weights* weights[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      tokens[group] = reinterpret_cast<const uint4*>(tile.token(params.call, (8 * group) + (lane / 4)));
      weights[group] = reinterpret_cast<const Weights*>(tile.weights(params.call, (8 * group) + (lane / 4)));
    }
    constexpr int kRunsPerStep = kStep / 8;
    const int end = min((split + 1) * params.split_cols, params.call.hidden) / 8;
#pragma unroll 1
    for (int first = split * params.split_cols / 8; first < end; first += kDepth * kRunsPerStep) {
      Step steps[kDepth]{};
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int run = first + (i * kRunsPerStep) + (lane % 4);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (run < end) steps[i].tokens[group] = tokens[group][run];
          if (run < end) steps[i].weights[group] = weights[group][run];
        }
      }
#pragma unroll
      for (const Step& step : steps) step.accumulate(sums, params.call.x.dtype);
    }
  }
};

}  // namespace moefuse::cuda::router
