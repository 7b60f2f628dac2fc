// FP8 weights, on the FP8 tensor cores or widened to BF16.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/experts/codecs/direct.cuh"
#include "formats/fp8.hpp"

namespace moefuse::cuda {

// Follows the codes of a unit with a float per warp and half: a warp's rows lie in one scale block. Per-channel scales
// go to the rows instead.
template <class Codes>
struct WithBlockScales : Codes {
  using Rows = ThreadRows<formats::Fp8>;
  static constexpr int kUnitBytes = Codes::kUnitBytes + (4 * sizeof(float2));
  static constexpr bool kUnitScales = true;

  static MOEFUSE_HD bool per_channel(const Rows& rows, int half) { return rows.matrix[half]->block.rows == 1; }

  static MOEFUSE_HD void encode(const Rows& rows, int t, std::byte* unit) {
    Codes::encode(rows, t, unit);
    if (t % 32 != 0) return;
    const auto scale = [&](int half) { return per_channel(rows, half) ? 1.0F : rows.scale(half, 0); };
    element_at<float2>(unit + Codes::kUnitBytes, t / 32) = {scale(0), scale(1)};
  }

  template <class Reader = PlainReader>
  static MOEFUSE_HD float2 unit_scales(const std::byte* unit, int t) {
    return Reader::template at<float2>(unit + Codes::kUnitBytes, t / 32);
  }

  static MOEFUSE_HD float row_scale(const Rows& rows, int half) {
    return per_channel(rows, half) ? rows.scale(half, 0) : 1.0F;
  }
};

// A word holds two registers of one step: the first in the high byte of each half, the second in the low byte.
struct WidenedFp8 : CodecDefaults<DType::kBF16> {
  using Traits = formats::Fp8;
  static constexpr int kUnitBytes = kStripRows * kUnitCols;

  struct Loaded {
    uint4 words[2];
  };

  static MOEFUSE_HD void encode(const ThreadRows<Traits>& rows, int t, std::byte* unit) {
    for (int word = 0; word < 8; ++word) {
      std::uint32_t bits = 0;
      for (int half = 0; half < 2; ++half) {
        for (int i = 0; i < 2; ++i) {
          bits |= rows.code(half, col_of(t, word / 2, (word % 2 * 2) + half, i)) << ((16 * i) + 8 - (8 * half));
        }
      }
      element_at<std::uint32_t>(unit, (4 * ((word / 4 * 128) + t)) + (word % 4)) = bits;
    }
  }

  template <class Reader = PlainReader>
  static MOEFUSE_HD Loaded load(const std::byte* unit, int t) {
    return {{Reader::template at<uint4>(unit, t), Reader::template at<uint4>(unit, 128 + t)}};
  }

  // E4M3's fields, dropped into the low end of BF16's, are worth the weight times 2^-120, subnormals included.
  static MOEFUSE_HD void decode(const Loaded& loaded, Fragments& out) {
    constexpr std::uint32_t kTwoTo120 = (127 + 120) << 7;
#pragma unroll
    for (int word = 0; word < 8; ++word) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::uint32_t bits = word_of(loaded.words[word / 4], word % 4) << (8 * half);
        out[word / 2][(word % 2 * 2) + half] =
            scale_pair((bits & 0x8000'8000) | (bits >> 4 & 0x07F0'07F0), kTwoTo120, 0);
      }
    }
  }
};

using Fp8Codec = WithBlockScales<DirectCodec<formats::Fp8, DType::kE4M3>>;
using Fp8Bf16Codec = WithBlockScales<WidenedFp8>;

}  // namespace moefuse::cuda
