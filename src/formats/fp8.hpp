// FP8: E4M3 weights with one float scale per block or per channel.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/traits.hpp"

namespace moefuse::formats {

// It keeps kGroup at 1, since a shard may cut a block anywhere.
struct Fp8 : Traits<Fp8> {
  static constexpr Format kFormat = Format::kFP8;
  static constexpr std::string_view kName = "fp8";
  static constexpr int kCodeBits = 8;
  static constexpr DType kDataType = DType::kE4M3;
  static constexpr bool kBlockScales = true;
  static constexpr std::array kScaleTypes{DType::kF32, DType::kBF16, DType::kF16, DType::kE8M0};
  static constexpr std::array kPrecisions{Precision::kFP8, Precision::kBF16};
  static constexpr float kLargestWeight = kBf16Max;

  static MOEFUSE_HD float decode(std::uint32_t code, float scale, float /*global*/) {
    return multiply(e4m3_to_float(static_cast<std::uint8_t>(code)), scale);
  }
  static MOEFUSE_HD std::uint32_t encode(float weight, float scale, float /*global*/) {
    return float_to_e4m3(divide(weight, scale));
  }
  static MOEFUSE_HD float wide_scale(float amax) { return scale_to_fit(amax, kE4m3Max); }
};

}  // namespace moefuse::formats
