// NVFP4 weights on the BF16 tensor cores.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/experts/codecs/e2m1.cuh"
#include "formats/nvfp4.hpp"

namespace moefuse::cuda {

// The codes are followed by widened scales, [quad][step][half]. Those have no sign and decode to no zero, so a negative
// scale flips its codes and a zero scale clears them.
struct Nvfp4Codec : E2m1Codec {
  using Traits = formats::Nvfp4;
  static constexpr int kUnitBytes = kCodeBytes + (kStripRows * kUnitSteps);
  static constexpr Precision kRounded = Precision::kNVFP4;

  struct Loaded {
    uint4 codes;
    uint2 scales;
  };

  static MOEFUSE_HD void encode(const ThreadRows<Traits>& rows, int t, std::byte* unit) {
    encode_codes(t, unit, [&](int half, int col) {
      const float scale = rows.scale(half, col);
      return scale == 0 ? 0 : rows.code(half, col) ^ (scale < 0 ? 8 : 0);
    });
    for (int half = 0; half < 2; ++half) {
      element_at<std::uint8_t>(unit + kCodeBytes, (2 * t) + half) = widen_scale(rows.scale(half, 16 * (t % 4)));
    }
  }

  template <class Reader = PlainReader>
  static MOEFUSE_HD Loaded load(const std::byte* unit, int t) {
    return {.codes = Reader::template at<uint4>(unit, t),
            .scales = Reader::template at<uint2>(unit + kCodeBytes, t / 4)};
  }

  // The multiplier should be the scale times 2^126, which overflows. It is 2^118, and the row's scale has the rest.
  static MOEFUSE_HD void decode(const Loaded& loaded, Fragments& out) {
    constexpr std::uint32_t kRebias = ((127 - 10 + 118) << 7) * 0x1'0001U;
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step) {
      const std::uint32_t scales = (spread_pair(step < 2 ? loaded.scales.x : loaded.scales.y, step % 2) * 16) + kRebias;
      E2m1Word::decode(word_of(loaded.codes, step), scales, out[step]);
    }
  }

  static MOEFUSE_HD float row_scale(const ThreadRows<Traits>& rows, int half) {
    return 0x1p8F * rows.global_scale(half);
  }
};

}  // namespace moefuse::cuda
