// How each precision quantizes activations. An amax leaves NaN out; a NaN element stays NaN.
#pragma once

#include "formats/floats.hpp"

namespace moefuse::formats {

// For a whole row, whose values are then stored as float_to_e4m3(x * (1 / scale)). It multiplies the FP32 sum.
MOEFUSE_HD float fp8_activation_scale(float amax, bool power_of_two) {
  const float scale = multiply(at_least(amax, 1e-4F), 1 / kE4m3Max);
  return power_of_two ? round_up_to_power_of_two(scale) : scale;
}

// For 32 values.
MOEFUSE_HD float mxfp8_activation_scale(float amax) {
  return round_up_to_power_of_two(at_least(amax * (1 / kE4m3Max), 0x1p-126F));
}

// A BF16 value.
MOEFUSE_HD float mxfp8_operand(float x, float scale) {
  const float inverse = divide(1, scale);  // exact, and shared by the group once inlined
  return round_to_bf16(round_to_e4m3(x * inverse) * scale);
}

// For a whole row, when no calibrated scale is given. It multiplies the FP32 sum.
MOEFUSE_HD float nvfp4_row_scale(float row_amax) {
  return multiply(at_least(row_amax, 1e-30F), 1 / (kE2m1Max * kE4m3Max));
}

// For 16 values: an E4M3 value, which may be zero.
MOEFUSE_HD float nvfp4_group_scale(float amax, float row_scale) {
  return round_to_e4m3(divide(amax, kE2m1Max * row_scale));
}

// The E2M1 value times its group's scale, which is exact in BF16.
MOEFUSE_HD float nvfp4_operand(float x, float group_scale, float row_scale) {
  if (is_nan(x)) return x;
  if (group_scale == 0) return 0;
  return multiply(e2m1_to_float(float_to_e2m1(divide(x, group_scale * row_scale))), group_scale);
}

}  // namespace moefuse::formats
