// MXFP4 weights, on the BF16 or the FP8 tensor cores. Each row is divided by its top scale, and a group stores its
// "drop": how many binades its own scale lies below that.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/experts/codecs/e2m1.cuh"
#include "formats/mxfp4.hpp"

namespace moefuse::cuda {

// Only a group of zeros can lie outside [0, 126], and it decodes to zero with any drop.
MOEFUSE_HD int drop_of(float scale, float top_scale) {
  return std::clamp(formats::float_to_e8m0(top_scale) - formats::float_to_e8m0(scale), 0, 126);
}

// The codes are followed by the exponent fields of the multipliers 2^(126 - drop), [quad][group][half].
struct Mxfp4Codec : E2m1Codec {
  using Traits = formats::Mxfp4;
  static constexpr int kUnitBytes = kCodeBytes + (kStripRows * 2);
  static constexpr bool kNormalizesRows = true;
  static constexpr Precision kRounded = Precision::kMXFP8;

  struct Loaded {
    uint4 codes;
    std::uint32_t exponents;
  };

  static MOEFUSE_HD void encode(const ThreadRows<Traits>& rows, int t, std::byte* unit) {
    encode_codes(t, unit, [&](int half, int col) { return rows.code(half, col); });
    for (int half = 0; half < 2; ++half) {
      const int drop = drop_of(rows.scale(half, t % 4 / 2 * 32), rows.top_scale[half]);
      if (t % 2 == half) element_at<std::uint8_t>(unit + kCodeBytes, t) = 127 + 126 - drop;
    }
  }

  template <class Reader = PlainReader>
  static MOEFUSE_HD Loaded load(const std::byte* unit, int t) {
    return {.codes = Reader::template at<uint4>(unit, t),
            .exponents = Reader::template at<std::uint32_t>(unit + kCodeBytes, t / 4)};
  }

  static MOEFUSE_HD void decode(const Loaded& loaded, Fragments& out) {
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step) {
      E2m1Word::decode(word_of(loaded.codes, step), spread_pair(loaded.exponents, step / 2) << 7, out[step]);
    }
  }

  static MOEFUSE_HD float row_scale(const ThreadRows<Traits>& rows, int half) { return rows.top_scale[half]; }
};

// The drop is folded into a table of the eight magnitudes as E4M3, which prmt reads four at a time.
//
// A unit is [half][thread][step] words, then the drops, [quad][step][half]. A word holds the two registers of one row:
// element i of the first has its magnitude in nibble i and its sign at bit 8 i + 7, and element i of the second has
// them in nibble 4 + i and at bit 8 i + 3.
struct Mxfp4Fp8Codec : CodecDefaults<DType::kE4M3> {
  using Traits = formats::Mxfp4;
  static constexpr int kCodeBytes = kStripRows * kUnitCols / 2;
  static constexpr int kUnitBytes = kCodeBytes + (kStripRows * kUnitSteps);
  static constexpr bool kNormalizesRows = true;
  // The table starts at 64 times the codes, and lowering its exponents is exact while 0.5 stays a normal number.
  static constexpr int kMaxFoldedDrop = 11;

  struct Loaded {
    uint4 codes[2];
    uint2 drops;

    [[nodiscard]] MOEFUSE_HD std::uint32_t drop(int step, int half) const {
      return pick_bytes(step < 2 ? drops.x : drops.y, 0, 0x4440 + (step % 2 * 2) + half);
    }
  };

  static MOEFUSE_HD void encode(const ThreadRows<Traits>& rows, int t, std::byte* unit) {
    for (int half = 0; half < 2; ++half) {
      for (int step = 0; step < kUnitSteps; ++step) {
        std::uint32_t word = 0;
        for (int i = 0; i < 8; ++i) {
          const std::uint32_t code = rows.code(half, col_of(t, step, i / 4 * 2, i % 4));
          word |= (code & 7) << (4 * i) | code >> 3 << ((8 * (i % 4)) + (i < 4 ? 7 : 3));
        }
        element_at<std::uint32_t>(unit, (kUnitSteps * ((128 * half) + t)) + step) = word;
      }
      element_at<std::uint8_t>(unit + kCodeBytes, (2 * t) + half) =
          drop_of(rows.scale(half, 32 * (t % 4)), rows.top_scale[half]);
    }
  }

  template <class Reader = PlainReader>
  static MOEFUSE_HD Loaded load(const std::byte* unit, int t) {
    return {.codes = {Reader::template at<uint4>(unit, t), Reader::template at<uint4>(unit, 128 + t)},
            .drops = Reader::template at<uint2>(unit + kCodeBytes, t / 4)};
  }

  static MOEFUSE_HD void decode(const Loaded& loaded, Fragments& out) {
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        decode_row(word_of(loaded.codes[half], step), loaded.drop(step, half), half, out[step]);
      }
    }
  }

  // The exact path: one step, unfolded. Returns the factors that its two rows' sums still need.
  static MOEFUSE_HD float2 decode_step(const Loaded& loaded, int step, std::uint32_t (&out)[4]) {
    const auto factor = [&](int half) {
      decode_row(word_of(loaded.codes[half], step), 0, half, out);
      return formats::float_from((127 - loaded.drop(step, half)) << 23);
    };
    return {factor(0), factor(1)};
  }

  static MOEFUSE_HD float row_scale(const ThreadRows<Traits>& rows, int half) { return rows.top_scale[half] / 64; }

 private:
  static MOEFUSE_HD void decode_row(std::uint32_t word, std::uint32_t drop, int half, std::uint32_t (&out)[4]) {
    constexpr std::uint32_t kSigns = 0x8080'8080;
    const std::uint32_t low = 0x6C68'6000 - (drop * 0x0808'0800);   // 0, 32, 64, 96
    const std::uint32_t high = 0x7C78'7470 - (drop * 0x0808'0808);  // 128, 192, 256, 384
    const std::uint32_t magnitudes = word & ~0x8888'8888U;
    out[half] = pick_bytes(low, high, magnitudes) | (word & kSigns);
    out[2 + half] = pick_bytes(low, high, magnitudes >> 16) | (word << 4 & kSigns);
  }
};

}  // namespace moefuse::cuda
