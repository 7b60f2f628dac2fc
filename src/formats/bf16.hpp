// Unquantized BF16 weights.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/traits.hpp"

namespace moefuse::formats {

struct Bf16 : Traits<Bf16> {
  static constexpr Format kFormat = Format::kBF16;
  static constexpr std::string_view kName = "bf16";
  static constexpr int kCodeBits = 16;
  static constexpr DType kDataType = DType::kBF16;
  static constexpr std::array kPrecisions{Precision::kBF16};
  static constexpr float kLargestWeight = kBf16Max;

  static MOEFUSE_HD float decode(std::uint32_t code, float /*scale*/, float /*global*/) {
    return bf16_to_float(static_cast<std::uint16_t>(code));
  }
  static MOEFUSE_HD std::uint32_t encode(float weight, float /*scale*/, float /*global*/) {
    return float_to_bf16(weight);
  }
};

}  // namespace moefuse::formats
