// The arithmetic of a logit, which both kernels and all tile sizes share so that its bits do not depend on the batch.
//
// H is cut into kSplits ranges by its size alone. Each is summed from zero in steps of 32 columns, and the ranges' sums
// are then added in order. In a step, lane 4 g + t supplies columns 8 t to 8 t + 7 of row g, for tokens and weights
// alike. That is not the order in which mma numbers its columns, but a dot product only needs both sides to agree, and
// it makes an operand one 16-byte load.
#pragma once

#include <cstdint>

#include "core/routing.hpp"
#include "cuda/router/instructions.cuh"

namespace moefuse::cuda::router {

inline constexpr int kSplits = 8;
inline constexpr int kStep = 32;
inline constexpr int kSplitUnit = 2 * kStep;  // what the staged kernel loads at a time
inline constexpr int kLogitsThreads = kSplits * kLanes;

struct LogitsParams {
  backend::LogitsCall call;
  int split_cols;  // a multiple of kSplitUnit
  int tile_rows;   // of the weights; it may be fewer than the kernel has room for
  int row_tiles;
};

// A block's tokens and weight rows. Operands past either end repeat the last row, and their sums are dropped.
struct Tile {
  std::int64_t first_token;
  int tokens;
  int first_row;
  int rows;

  // Neighbouring blocks share their tokens, which then come from memory once.
  __device__ static Tile of_block(const LogitsParams& params, int tile_tokens) {
    const int block = static_cast<int>(blockIdx.x);
    const int first_token = block / params.row_tiles * tile_tokens;
    const int first_row = block % params.row_tiles * params.tile_rows;
    return {.first_token = first_token,
            .tokens = min(tile_tokens, params.call.tokens - first_token),
            .first_row = first_row,
            .rows = min(params.tile_rows, routing::weight_rows(params.call) - first_row)};
  }

  [[nodiscard]] __device__ const std::byte* token(const backend::LogitsCall& call, int index) const {
    return routing::row_of(call.x, first_token + min(index, tokens - 1));
  }
  [[nodiscard]] __device__ const std::byte* weights(const backend::LogitsCall& call, int index) const {
    return routing::weight_row(call, first_row + min(index, rows - 1));
  }
};

__device__ __forceinline__ void add_to(float4& total, float4 part) {
  total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
}

// One step of 16 tokens (rows g and g + 8) by 8 weight rows of the tokens' own type.
template <DType kType>
struct NarrowProduct {
  using Weights = uint4;

  __device__ static void accumulate(float4& sum, uint4 upper, uint4 lower, Weights weights, DType /*tokens*/) {
    mma<kType>(sum, {upper.x, lower.x, upper.y, lower.y}, {weights.x, weights.y});
    mma<kType>(sum, {upper.z, lower.z, upper.w, lower.w}, {weights.z, weights.w});
  }
};

// The same with F32 weights. TF32 holds a BF16 or F16 token exactly, and a weight as the sum of two terms.
struct WideProduct {
  struct Weights {
    float4 first;
    float4 second;
  };

  __device__ static void accumulate(float4& sum, uint4 upper, uint4 lower, const Weights& weights, DType tokens) {
    // Tensor cores truncate their sums, so each step starts from zero and is added with rounding.
    float4 step{};
    add_pair(step, upper.x, lower.x, {weights.first.x, weights.first.y}, tokens);
    add_pair(step, upper.y, lower.y, {weights.first.z, weights.first.w}, tokens);
    add_pair(step, upper.z, lower.z, {weights.second.x, weights.second.y}, tokens);
    add_pair(step, upper.w, lower.w, {weights.second.z, weights.second.w}, tokens);
    add_to(sum, step);
  }

 private:
  __device__ static void add_pair(float4& sum, std::uint32_t upper, std::uint32_t lower, float2 weights, DType tokens) {
    const auto widen = [&](std::uint32_t word) {
      const auto bits = static_cast<std::uint16_t>(word);
      return formats::bits_of(tokens == DType::kF16 ? formats::f16_to_float(bits) : formats::bf16_to_float(bits));
    };
    const auto head = [](float weight) { return (formats::bits_of(weight) + 0x1000U) & ~0x1FFFU; };
    const auto tail = [&](float weight) { return formats::bits_of(weight - formats::float_from(head(weight))); };
    const uint4 a{widen(upper), widen(lower), widen(upper >> 16), widen(lower >> 16)};
    mma<DType::kF32>(sum, a, {tail(weights.x), tail(weights.y)});
    mma<DType::kF32>(sum, a, {head(weights.x), head(weights.y)});
  }
};

// A warp's operands for one step, and its sums: tokens and weight rows both come in groups of 8.
template <class Product, int kTokenGroups, int kRowGroups>
struct Operands {
  static constexpr int kTokenPairs = (kTokenGroups + 1) / 2;
  using Sums = float4[kTokenPairs][kRowGroups];

  uint4 tokens[2 * kTokenPairs];
  typename Product::Weights weights[kRowGroups];

  __device__ __forceinline__ void accumulate(Sums& sums, DType token_type) const {
#pragma unroll
    for (int pair = 0; pair < kTokenPairs; ++pair) {
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        Product::accumulate(sums[pair][group], tokens[2 * pair], tokens[(2 * pair) + 1], weights[group], token_type);
      }
    }
  }
};

// A tile's sums on their way out, in kParts parts to be added in order.
template <int kSize, int kParts>
struct TileSums {
  // An mma always has 16 tokens. The padding keeps the four tokens that half a warp stores to in different banks.
  float sums[kParts][kSize < 16 ? 16 : kSize][kSize | 8];

  // A warp's sums, which start at these indices.
  template <int kTokenPairs, int kRowGroups>
  __device__ __forceinline__ void put(int part, int first_token, int first_row,
                                      const float4 (&values)[kTokenPairs][kRowGroups]) {
    const int lane = static_cast<int>(threadIdx.x) % kLanes;
#pragma unroll
    for (int i = 0; i < kTokenPairs * kRowGroups; ++i) {
      const float4 value = values[i / kRowGroups][i % kRowGroups];
      const int token = first_token + (i / kRowGroups * 16) + (lane / 4);
      const int row = first_row + (i % kRowGroups * 8) + (lane % 4 * 2);
      *reinterpret_cast<float2*>(&sums[part][token][row]) = {value.x, value.y};
      *reinterpret_cast<float2*>(&sums[part][token + 8][row]) = {value.z, value.w};
    }
  }

  // Thread i stores weight row i % kSize, whose column this is.
  __device__ void store(const Tile& tile, const routing::LogitColumn& column) const {
    const int row = static_cast<int>(threadIdx.x) % kSize;
    if (row >= tile.rows) return;
#pragma unroll 2
    for (int token = static_cast<int>(threadIdx.x) / kSize; token < tile.tokens; token += kLogitsThreads / kSize) {
      float total = 0;
      for (const auto& part : sums) total += part[token][row];
      column.store(tile.first_token + token, total);
    }
  }
};

}  // namespace moefuse::cuda::router
