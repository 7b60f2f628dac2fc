// NF3: eight levels, spaced for normally distributed weights, with one E4M3 scale per 32.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/traits.hpp"

namespace moefuse::formats {

struct Nf3 : Traits<Nf3> {
  static constexpr Format kFormat = Format::kNF3;
  static constexpr std::string_view kName = "nf3";
  static constexpr int kCodeBits = 3;
  static constexpr DType kDataType = DType::kU8;
  static constexpr bool kUnpackedCodes = true;
  static constexpr int kGroup = 32;
  static constexpr std::array kScaleTypes{DType::kE4M3, DType::kF32, DType::kBF16, DType::kF16};
  static constexpr bool kE4m3Scales = true;
  static constexpr std::array kPrecisions{Precision::kBF16};
  static constexpr float kLargestWeight = kE4m3Max;

  // 0.1275, 0.3563, 0.6047 and 1 as BF16, for `step` from 0 to 3. There is no zero.
  static MOEFUSE_HD float magnitude(std::uint32_t step) {
    return bf16_to_float(static_cast<std::uint16_t>(0x3F80'3F1B'3EB6'3E03ULL >> (16 * step)));
  }
  // Codes ascend from -1 to 1; they are not sign and magnitude.
  static MOEFUSE_HD float level(std::uint32_t code) {
    const std::uint32_t negative = (~code >> 2) & 1U;
    return detail::with_sign(magnitude((code ^ (3 * negative)) & 3U), negative);
  }

  static MOEFUSE_HD float decode(std::uint32_t code, float scale, float /*global*/) {
    return round_to_bf16(level(code) * scale);
  }
  static MOEFUSE_HD std::uint32_t encode(float weight, float scale, float /*global*/) {
    std::uint32_t step = 0;
    for (std::uint32_t i = 0; i < 3; ++i) step += magnitude_of(weight) > midpoint(i) * scale ? 1 : 0;
    return weight < 0 ? 3 - step : 4 + step;
  }

  // With so few levels it pays to clip the largest weight, so this tries five scales from just above the group's
  // amax downwards and keeps the best. Only a group of zeros gets a scale of zero.
  static MOEFUSE_HD float group_scale(const std::array<float, kGroup>& weights, float /*global*/) {
    const float amax = amax_of(weights);
    if (amax == 0) return 0;
    const int nearest = float_to_e4m3(amax);
    const int first = nearest < 0x7E ? nearest + 1 : nearest;
    float best = 0;
    float least_error = 0;
    for (int bits = first; bits > first - 5 && bits > 0; --bits) {
      const float scale = e4m3_to_float(static_cast<std::uint8_t>(bits));
      const float error = squared_error(weights, scale);
      if (bits == first || error < least_error) {
        best = scale;
        least_error = error;
      }
    }
    return best;
  }

 private:
  // Between a step and the next. Its product with an E4M3 scale is exact.
  static MOEFUSE_HD float midpoint(std::uint32_t step) { return (magnitude(step) + magnitude(step + 1)) / 2; }

  static MOEFUSE_HD float squared_error(const std::array<float, kGroup>& weights, float scale) {
    std::array<float, 4> values{};
    for (std::uint32_t step = 0; step < 4; ++step) values[step] = decode(4 + step, scale, 1);
    float sum = 0;
    for (const float weight : weights) {
      float least = kLargestWeight;
      for (const float value : values) {
        const float distance = magnitude_of(magnitude_of(weight) - value);
        least = distance < least ? distance : least;
      }
      sum += multiply(least, least);
    }
    return sum;
  }
};

}  // namespace moefuse::formats
