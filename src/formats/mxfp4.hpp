// MXFP4: E2M1 weights with one power-of-two scale per 32.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/traits.hpp"

namespace moefuse::formats {

struct Mxfp4 : Traits<Mxfp4> {
  static constexpr Format kFormat = Format::kMXFP4;
  static constexpr std::string_view kName = "mxfp4";
  static constexpr int kCodeBits = 4;
  static constexpr DType kDataType = DType::kU8;
  static constexpr int kGroup = 32;
  static constexpr std::array kScaleTypes{DType::kE8M0};
  static constexpr std::array kPrecisions{Precision::kBF16, Precision::kFP8, Precision::kMXFP8};
  // Kernels divide a row by its largest scale, and what is left must be a normal number.
  static constexpr float kMaxScaleRatio = 0x1p126F;
  static constexpr float kLargestWeight = kE2m1Max * 0x1p125F;

  static MOEFUSE_HD float decode(std::uint32_t code, float scale, float /*global*/) {
    return multiply(e2m1_to_float(static_cast<std::uint8_t>(code)), scale);
  }
  static MOEFUSE_HD std::uint32_t encode(float weight, float scale, float /*global*/) {
    return float_to_e2m1(divide(weight, scale));
  }
  // Rounded up, so that no weight is clipped. A group of zeros gets the smallest scale.
  static MOEFUSE_HD float group_scale(const std::array<float, kGroup>& weights, float /*global*/) {
    return at_least(round_up_to_power_of_two(divide(amax_of(weights), kE2m1Max)), 0x1p-127F);
  }
};

}  // namespace moefuse::formats
