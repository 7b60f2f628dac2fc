// Logits for many tokens. Warps share a 128 x 128 tile through a ring in shared memory, and each sums its 64 x 32
// part over all of H.
#pragma once

#include "cuda/router/products.cuh"

namespace moefuse::cuda::router {

template <class Product>
struct StagedLogits {
  static constexpr int kTileSize = 128;
  static constexpr int kStages = 4;
  static constexpr int kRuns = kSplitUnit / 8;  // of 16 bytes, in a stage's row
  static constexpr int kRowsAtOnce = kLogitsThreads / kRuns;
  using Step = Operands<Product, 8, 4>;

  struct Stage {
    uint4 tokens[kTileSize][kRuns];
    uint4 weights[kTileSize][kRuns];
  };
  union Shared {
    Stage ring[kStages];
    TileSums<kTileSize, 1> result;
  };

  __device__ static const auto& sum(const LogitsParams& params, const Tile& tile, Shared& shared) {
    const backend::LogitsCall& call = params.call;
    const int warp = static_cast<int>(threadIdx.x) / kLanes;
    const int first_token = warp / 4 * 64;
    const int first_row = warp % 4 * 32;
    const Loader loader(call, tile);
    for (int stage = 0; stage < kStages - 1; ++stage) loader.load(shared, stage, call.hidden);

    typename Step::Sums totals{};
    const int stages = formats::ceil_div(call.hidden, kSplitUnit);
    for (int stage = 0; stage < stages;) {
      typename Step::Sums sums{};
#pragma unroll 1
      for (const int end = min(stage + (params.split_cols / kSplitUnit), stages); stage < end; ++stage) {
        cp_async_wait_group<kStages - 2>();
        // Past this barrier every thread's part of `stage` has arrived, and nobody still reads the stage before it,
        // whose slot the next load takes.
        __syncthreads();
        loader.load(shared, stage + kStages - 1, call.hidden);
        multiply(shared.ring[stage % kStages], first_token, first_row, call.x.dtype, sums);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) add_to(totals[i / 4][i % 4], sums[i / 4][i % 4]);
    }
    __syncthreads();  // the result takes the ring's place
    shared.result.put(0, first_token, first_row, totals);
    return shared.result;
  }

 private:
  // Eight lanes at a time read four runs from each of two rows. Swapping the halves of odd rows spreads those over
  // all banks.
  __device__ static int swizzle(int row, int run) { return run ^ (row % 2 * 4); }

  // A thread copies one run from every kRowsAtOnce-th row.
  class Loader {
   public:
    __device__ Loader(const backend::LogitsCall& call, const Tile& tile) {
#pragma unroll
      for (int i = 0; i < kTileSize / kRowsAtOnce; ++i) {
        tokens_[i] = tile.token(call, row_ + (i * kRowsAtOnce));
        weights_[i] = tile.weights(call, row_ + (i * kRowsAtOnce));
      }
    }

    // Commits a group even past the end of H, so that the count of pending groups always names the same stage.
    __device__ void load(Shared& shared, int stage, int hidden) const {
      if (stage * kSplitUnit < hidden) {
        Stage& slot = shared.ring[stage % kStages];
        const int col = (stage * kSplitUnit) + (8 * run_);
        const bool inside = col < hidden;
        const int offset = inside ? 2 * col : 0;
#pragma unroll
        for (int i = 0; i < kTileSize / kRowsAtOnce; ++i) {
          const int row = row_ + (i * kRowsAtOnce);
          cp_async(&slot.tokens[row][swizzle(row_, run_)], tokens_[i] + offset, inside);
          cp_async(&slot.weights[row][swizzle(row_, run_)], weights_[i] + offset, inside);
        }
      }
      cp_async_commit_group();
    }

   private:
    int row_ = static_cast<int>(threadIdx.x) / kRuns;
    int run_ = static_cast<int>(threadIdx.x) % kRuns;
    const std::byte* tokens_[kTileSize / kRowsAtOnce];
    const std::byte* weights_[kTileSize / kRowsAtOnce];
  };

  __device__ __forceinline__ static void multiply(const Stage& stage, int first_token, int first_row, DType token_type,
                                                  typename Step::Sums& sums) {
    const int lane = static_cast<int>(threadIdx.x) % kLanes;
#pragma unroll
    for (int half = 0; half < kSplitUnit / kStep; ++half) {
      const int run = swizzle(lane / 4, (4 * half) + (lane % 4));
      Step step;
#pragma unroll
      for (int group = 0; group < 4; ++group)
        step.weights[group] = stage.weights[first_row + (8 * group) + (lane / 4)][run];
#pragma unroll
      for (int group = 0; group < 8; ++group)
        step.tokens[group] = stage.tokens[first_token + (8 * group) + (lane / 4)][run];
      step.accumulate(sums, token_type);
    }
  }
};

}  // namespace moefuse::cuda::router
