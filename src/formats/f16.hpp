// Unquantized F16 weights.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/traits.hpp"

namespace moefuse::formats {

struct F16 : Traits<F16> {
  static constexpr Format kFormat = Format::kF16;
  static constexpr std::string_view kName = "f16";
  static constexpr int kCodeBits = 16;
  static constexpr DType kDataType = DType::kF16;
  static constexpr std::array kPrecisions{Precision::kF16};
  static constexpr float kLargestWeight = kF16Max;

  static MOEFUSE_HD float decode(std::uint32_t code, float /*scale*/, float /*global*/) {
    return f16_to_float(static_cast<std::uint16_t>(code));
  }
  static MOEFUSE_HD std::uint32_t encode(float weight, float /*scale*/, float /*global*/) {
    return float_to_f16(weight);
  }
};

}  // namespace moefuse::formats
