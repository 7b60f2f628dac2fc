// NVFP4: E2M1 weights with one E4M3 scale per 16 and one FP32 scale per expert.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/traits.hpp"

namespace moefuse::formats {

struct Nvfp4 : Traits<Nvfp4> {
  static constexpr Format kFormat = Format::kNVFP4;
  static constexpr std::string_view kName = "nvfp4";
  static constexpr int kCodeBits = 4;
  static constexpr DType kDataType = DType::kU8;
  static constexpr int kGroup = 16;
  static constexpr bool kGlobalScale = true;
  static constexpr std::array kScaleTypes{DType::kE4M3};
  static constexpr std::array kPrecisions{Precision::kBF16, Precision::kNVFP4};
  static constexpr float kLargestWeight = kBf16Max;

  // The inner product is exact, even in BF16.
  static MOEFUSE_HD float decode(std::uint32_t code, float scale, float global) {
    return multiply(e2m1_to_float(static_cast<std::uint8_t>(code)) * scale, global);
  }
  static MOEFUSE_HD std::uint32_t encode(float weight, float scale, float global) {
    return float_to_e2m1(divide(weight, scale * global));
  }
  // As ModelOpt: 1 for a group of zeros, and never less than E4M3's smallest subnormal.
  static MOEFUSE_HD float group_scale(const std::array<float, kGroup>& weights, float global) {
    const float wanted = divide(amax_of(weights), kE2m1Max * global);
    return wanted == 0 ? 1.0F : round_to_e4m3(at_least(wanted, 0x1p-9F));
  }
  static MOEFUSE_HD float wide_scale(float amax) { return scale_to_fit(amax, kE2m1Max * kE4m3Max); }
};

}  // namespace moefuse::formats
