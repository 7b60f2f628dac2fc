// The narrow float encodings. Every conversion rounds to nearest even and gives the same bits on host and device.
#pragma once

#include <bit>
#include <cstdint>

#include "formats/portable.hpp"

namespace moefuse::formats {

inline constexpr float kBf16Max = 0x1.FEp127F;
inline constexpr float kF16Max = 65504;
inline constexpr float kE4m3Max = 448;
inline constexpr float kE2m1Max = 6;

MOEFUSE_HD std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
MOEFUSE_HD float float_from(std::uint32_t bits) { return std::bit_cast<float>(bits); }
MOEFUSE_HD float magnitude_of(float value) { return float_from(bits_of(value) & 0x7FFF'FFFFU); }
MOEFUSE_HD bool is_nan(float value) { return (bits_of(value) & 0x7FFF'FFFFU) > 0x7F80'0000U; }

namespace detail {

// Whether a narrow float is subnormal is as good as random, and the host compiler would make ?: a branch.
MOEFUSE_HD std::uint32_t select(bool first, std::uint32_t a, std::uint32_t b) {
#ifdef __CUDA_ARCH__
  return first ? a : b;
#else
  return b ^ ((a ^ b) & (0U - static_cast<std::uint32_t>(first)));
#endif
}

// A small float's exponent and mantissa fields, without its sign, infinities or NaNs.
template <int kMantissaBits, int kBias>
struct Minifloat {
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr std::uint32_t kRebias = (127U - kBias) << 23;
  static constexpr std::uint32_t kSmallestNormal = kRebias + (1U << 23);
  // The FP32 number whose last place is worth one subnormal step: adding it rounds to that step.
  static constexpr std::uint32_t kSubnormalAnchor = kSmallestNormal + (std::uint32_t{kDropped} << 23);

  static MOEFUSE_HD float decode(std::uint32_t fields) {
    const float subnormal = float_from(kSubnormalAnchor + fields) - float_from(kSubnormalAnchor);
    return float_from(select(fields >> kMantissaBits == 0, bits_of(subnormal), (fields << kDropped) + kRebias));
  }

  // Saturates at the code `largest`.
  static MOEFUSE_HD std::uint32_t encode(float value, std::uint32_t largest) {
    const std::uint32_t bits = bits_of(value) & 0x7FFF'FFFFU;
    const std::uint32_t subnormal = bits_of(float_from(bits) + float_from(kSubnormalAnchor)) - kSubnormalAnchor;
    const std::uint32_t to_nearest_even = (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1U);
    const std::uint32_t normal = (bits - kRebias + to_nearest_even) >> kDropped;
    const std::uint32_t fields = select(bits < kSmallestNormal, subnormal, normal);
    return fields < largest ? fields : largest;
  }
};

MOEFUSE_HD float with_sign(float magnitude, std::uint32_t sign) { return float_from(bits_of(magnitude) | sign << 31); }

}  // namespace detail

MOEFUSE_HD float bf16_to_float(std::uint16_t bits) { return float_from(std::uint32_t{bits} << 16); }

MOEFUSE_HD std::uint16_t float_to_bf16(float value) {
#ifdef __CUDA_ARCH__
  std::uint16_t result = 0;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
#else
  const std::uint32_t bits = bits_of(value);
  return static_cast<std::uint16_t>(is_nan(value) ? 0x7FFFU : (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
#endif
}

MOEFUSE_HD float round_to_bf16(float value) { return bf16_to_float(float_to_bf16(value)); }

MOEFUSE_HD float f16_to_float(std::uint16_t bits) {
#ifdef __CUDA_ARCH__
  float result = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
#else
  const std::uint32_t fields = bits & 0x7FFFU;
  const float special = float_from(0x7F80'0000U | fields << 13);
  return detail::with_sign(fields >= 0x7C00U ? special : detail::Minifloat<10, 15>::decode(fields), bits >> 15U);
#endif
}

// Overflows to infinity.
MOEFUSE_HD std::uint16_t float_to_f16(float value) {
#ifdef __CUDA_ARCH__
  std::uint16_t result = 0;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
#else
  const std::uint32_t code = (bits_of(value) >> 31 << 15) | detail::Minifloat<10, 15>::encode(value, 0x7C00U);
  return static_cast<std::uint16_t>(is_nan(value) ? 0x7FFFU : code);
#endif
}

// E4M3 has no infinity; 0x7F and 0xFF are NaN.
MOEFUSE_HD float e4m3_to_float(std::uint8_t bits) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  std::uint32_t pair = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(std::uint16_t{bits}));
  return f16_to_float(static_cast<std::uint16_t>(pair));
#else
  const std::uint32_t fields = bits & 0x7FU;
  const float nan = float_from(0x7FC0'0000U);
  return detail::with_sign(fields == 0x7FU ? nan : detail::Minifloat<3, 7>::decode(fields), bits >> 7U);
#endif
}

// Saturates at 448, infinities included. NaN stays NaN.
MOEFUSE_HD std::uint8_t float_to_e4m3(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  std::uint16_t pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return static_cast<std::uint8_t>(pair);
#else
  const std::uint32_t code = (bits_of(value) >> 31 << 7) | detail::Minifloat<3, 7>::encode(value, 0x7EU);
  return static_cast<std::uint8_t>(is_nan(value) ? 0x7FU : code);
#endif
}

MOEFUSE_HD float round_to_e4m3(float value) { return e4m3_to_float(float_to_e4m3(value)); }

// The low four bits: a sign over 0, 0.5, 1, 1.5, 2, 3, 4, 6.
MOEFUSE_HD float e2m1_to_float(std::uint8_t bits) {
  return detail::with_sign(detail::Minifloat<1, 1>::decode(bits & 7U), (bits >> 3U) & 1U);
}

// Saturates at 6. E2M1 has no NaN: the caller deals with it.
MOEFUSE_HD std::uint8_t float_to_e2m1(float value) {
  return static_cast<std::uint8_t>((bits_of(value) >> 31 << 3) | detail::Minifloat<1, 1>::encode(value, 7U));
}

// 2^(bits - 127). The two ends are not what a shift into the exponent field gives: 0 is 2^-127 and 0xFF is NaN.
MOEFUSE_HD float e8m0_to_float(std::uint8_t bits) {
  const std::uint32_t top_mantissa_bit = bits == 0 || bits == 0xFF ? 1U << 22 : 0U;
  return float_from(std::uint32_t{bits} << 23 | top_mantissa_bit);
}

// Of a power of two from 2^-127.
MOEFUSE_HD std::uint8_t float_to_e8m0(float value) { return static_cast<std::uint8_t>(bits_of(value) >> 23); }

// Of a value that is not negative. Zero and infinity stay; subnormals become 2^-126.
MOEFUSE_HD float round_up_to_power_of_two(float value) {
  return float_from((bits_of(value) + 0x007F'FFFFU) & 0x7F80'0000U);
}

}  // namespace moefuse::formats
