// Small floating-point types, from their definitions.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace moefuse::reference {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Sign, exponent and mantissa, with subnormals.
struct FloatType {
  int exponent_bits = 0;
  int mantissa_bits = 0;
  double largest = 0;
  bool has_infinity = false;  // a type without one saturates

  [[nodiscard]] constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }

  [[nodiscard]] double decode(std::uint32_t bits) const {
    const int mantissa = static_cast<int>(bits % (1U << mantissa_bits));
    const int exponent = static_cast<int>((bits >> mantissa_bits) % (1U << exponent_bits));
    const int significand = exponent == 0 ? mantissa : mantissa + (1 << mantissa_bits);
    double size = std::ldexp(significand, std::max(exponent, 1) - bias() - mantissa_bits);
    if (size > largest) size = has_infinity && mantissa == 0 ? kInfinity : kNaN;
    return bits >> (exponent_bits + mantissa_bits) != 0 ? -size : size;
  }

  // To nearest, ties to even. NaN stays NaN.
  [[nodiscard]] double round(double value) const {
    const double size = std::min(std::abs(value), 2 * largest);
    const auto binade = std::bit_cast<double>(std::bit_cast<std::uint64_t>(size) >> 52 << 52);
    const auto smallest_normal = std::bit_cast<double>(static_cast<std::uint64_t>(1024 - bias()) << 52);
    // The last bit of `shift` is worth one step of this type, so adding it makes the processor round to a step.
    const double shift = std::max(binade, smallest_normal) * static_cast<double>(1LL << (52 - mantissa_bits));
    const double rounded = (size + shift) - shift;
    const double beyond = has_infinity ? kInfinity : largest;
    return std::copysign(rounded > largest ? beyond : rounded, value);
  }
};

inline constexpr FloatType kBf16{.exponent_bits = 8, .mantissa_bits = 7, .largest = 0x1.fep127, .has_infinity = true};
inline constexpr FloatType kF16{.exponent_bits = 5, .mantissa_bits = 10, .largest = 65504, .has_infinity = true};
inline constexpr FloatType kE4M3{.exponent_bits = 4, .mantissa_bits = 3, .largest = 448};
inline constexpr FloatType kE2M1{.exponent_bits = 2, .mantissa_bits = 1, .largest = 6};

inline double decode_e8m0(std::uint32_t bits) {
  return bits == 0xFF ? kNaN : std::ldexp(1.0, static_cast<int>(bits) - 127);
}

}  // namespace moefuse::reference
