// NF3 weights on the BF16 tensor cores.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/experts/codecs/codec.cuh"
#include "formats/nf3.hpp"

namespace moefuse::cuda {

// A unit is [3][thread] words, then widened scales, [quad][group][half]. Word w holds step w, a code in the low three
// bits of each nibble, and the nibbles' top bits hold bit w of step 3's codes. The levels are symmetric, so a negative
// scale mirrors its codes.
struct Nf3Codec : CodecDefaults<DType::kBF16> {
  using Traits = formats::Nf3;
  static constexpr bool kGainsFromPairing = true;
  static constexpr int kCodeBytes = kStripRows * kUnitCols * 3 / 8;
  static constexpr int kUnitBytes = kCodeBytes + (kStripRows * 2);

  struct Loaded {
    std::uint32_t codes[3];
    std::uint32_t scales;
  };

  static MOEFUSE_HD void encode(const ThreadRows<Traits>& rows, int t, std::byte* unit) {
    std::uint32_t words[3] = {};
    for (int step = 0; step < kUnitSteps; ++step) {
      for (int nibble = 0; nibble < 8; ++nibble) {
        const int half = nibble / 2 % 2;
        const int col = col_of(t, step, nibble / 2, nibble % 2);
        const std::uint32_t code = rows.code(half, col) ^ (rows.scale(half, col) < 0 ? 7 : 0);
        for (int w = 0; w < 3; ++w) {
          if (step == w) words[w] |= code << (4 * nibble);
          if (step == 3) words[w] |= (code >> w & 1) << ((4 * nibble) + 3);
        }
      }
    }
    for (int w = 0; w < 3; ++w) element_at<std::uint32_t>(unit, (128 * w) + t) = words[w];
    for (int half = 0; half < 2; ++half) {
      const int col = t % 4 / 2 * 32;  // no code is zero, so padding needs a zero scale
      const float scale = rows.holds(half, col) ? rows.scale(half, col) : 0;
      if (t % 2 == half) element_at<std::uint8_t>(unit + kCodeBytes, t) = widen_scale(scale);
    }
  }

  template <class Reader = PlainReader>
  static MOEFUSE_HD Loaded load(const std::byte* unit, int t) {
    const auto word = [&](int index) { return Reader::template at<std::uint32_t>(unit, index); };
    return {.codes = {word(t), word(128 + t), word(256 + t)}, .scales = word(384 + (t / 4))};
  }

  static MOEFUSE_HD void decode(const Loaded& loaded, Fragments& out) {
    const auto& codes = loaded.codes;
    const std::uint32_t last =
        (codes[0] >> 3 & 0x1111'1111) | (codes[1] >> 2 & 0x2222'2222) | (codes[2] >> 1 & 0x4444'4444);
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step) {
      const std::uint32_t selectors = step < 3 ? codes[step % 3] & 0x7777'7777 : last;
      const std::uint32_t scales = spread_pair(loaded.scales, step / 2) << 4;
#pragma unroll
      for (int reg = 0; reg < 4; reg += 2) {
        const std::uint32_t low = pick_bytes(kLowBytes[0], kLowBytes[1], selectors >> (8 * reg));
        const std::uint32_t high = pick_bytes(kHighBytes[0], kHighBytes[1], selectors >> (8 * reg));
        out[step][reg] = scale_pair(pick_bytes(low, high, 0x5140), scales, 0);
        out[step][reg + 1] = scale_pair(pick_bytes(low, high, 0x7362), scales, 1);
      }
    }
  }

 private:
  // The bytes of the eight BF16 levels times 2^117. A widened scale, shifted into a BF16 with no rebias so that zero
  // stays zero, is short by that factor.
  static constexpr std::uint32_t kLowBytes[2] = {0x8336'9B00, 0x009B'3683};
  static constexpr std::uint32_t kHighBytes[2] = {0xF8F9'F9FA, 0x7A79'7978};
};

}  // namespace moefuse::cuda
