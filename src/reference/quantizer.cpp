// The quantizers are defined in FP32 arithmetic, to the bit, so here alone the oracle computes in float.
#include "reference/quantizer.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "reference/numbers.hpp"
#include "reference/reference.hpp"

namespace moefuse::reference {
namespace {

float to_bf16(double value) { return static_cast<float>(kBf16.round(value)); }

// Ignores NaN.
float largest_magnitude(std::span<const double> values) {
  double largest = 0;
  for (const double value : values) largest = std::abs(value) > largest ? std::abs(value) : largest;
  return to_bf16(largest);
}

float next_power_of_two(float value) {
  if (!std::isfinite(value)) return value;
  const float below = std::ldexp(1.0F, std::ilogb(value));
  return below == value ? value : 2 * below;
}

void round_fp8(std::span<double> row, float amax, bool power_of_two) {
  float scale = std::max(amax, 1e-4F) * (1 / 448.0F);
  if (power_of_two) scale = next_power_of_two(scale);
  for (double& value : row) value = kE4M3.round(to_bf16(value) * (1 / scale)) * scale;
}

void round_mxfp8(std::span<double> group, float amax) {
  const float scale = next_power_of_two(std::max(amax * (1 / 448.0F), 0x1p-126F));
  for (double& value : group) value = kBf16.round(kE4M3.round(to_bf16(value) / scale) * scale);
}

void round_nvfp4(std::span<double> group, float amax, float row_scale) {
  const auto scale = static_cast<float>(kE4M3.round(amax / (6 * row_scale)));
  for (double& value : group) {
    if (std::isnan(value)) continue;
    value = scale == 0 ? 0 : kE2M1.round(to_bf16(value) / (scale * row_scale)) * scale * row_scale;
  }
}

}  // namespace

std::vector<double> Quantizer::operands(std::span<const double> row, std::span<const double> scale_source) const {
  std::vector<double> result(row.begin(), row.end());
  const auto each_group = [&](std::int64_t size, auto round) {
    for (std::int64_t first = 0; first < std::ssize(row); first += size) {
      const std::int64_t count = std::min(size, std::ssize(row) - first);
      round(std::span(result).subspan(first, count), largest_magnitude(scale_source.subspan(first, count)));
    }
  };
  if (precision == Precision::kFP8) {
    round_fp8(result, largest_magnitude(scale_source), power_of_two_scales);
  } else if (precision == Precision::kMXFP8) {
    each_group(32, round_mxfp8);
  } else if (precision == Precision::kNVFP4) {
    const float dynamic_scale = std::max(largest_magnitude(scale_source), 1e-30F) * (1 / 2688.0F);
    const float row_scale = calibrated_scale > 0 ? calibrated_scale : dynamic_scale;
    each_group(16, [&](auto group, float amax) { round_nvfp4(group, amax, row_scale); });
  }
  return result;
}

std::vector<double> Quantizer::play(std::span<const double> row, std::span<const double> doubt) const {
  std::vector<double> smaller(row.size());
  std::vector<double> larger(row.size());
  for (std::size_t i = 0; i < row.size(); ++i) {
    smaller[i] = row[i] - std::copysign(doubt[i], row[i]);
    larger[i] = row[i] + std::copysign(doubt[i], row[i]);
  }
  const std::vector<double> nominal = operands(row);
  std::vector<double> result(row.size());
  for (const std::vector<double>* values : {&smaller, &larger}) {
    for (const std::vector<double>* scale_source : {&smaller, &larger}) {
      const std::vector<double> moved = operands(*values, *scale_source);
      for (std::size_t i = 0; i < row.size(); ++i) result[i] = std::max(result[i], std::abs(moved[i] - nominal[i]));
    }
  }
  return result;
}

Matrix round_activations(const Matrix& x, const ExpertsOptions& options) {
  const Quantizer quantizer{.precision = options.precision.value_or(Precision::kBF16),
                            .power_of_two_scales = options.power_of_two_scales,
                            .calibrated_scale = options.input_scale};
  Matrix rounded(x.rows(), x.cols());
  for (std::int64_t row = 0; row < x.rows(); ++row) std::ranges::copy(quantizer.operands(x[row]), rounded[row].begin());
  return rounded;
}

}  // namespace moefuse::reference
