#include "cpu/operands.hpp"

#include <algorithm>

#include "cpu/rows.hpp"
#include "formats/activation_scales.hpp"
#include "formats/strided.hpp"

namespace moefuse::cpu {
namespace {

constexpr std::size_t kGivenFp8Group = 128;
constexpr std::size_t kMxfp8Group = 32;
constexpr std::size_t kNvfp4Group = 16;

// Leaves NaN out.
float amax_of(std::span<const float> values) {
  float amax = 0;
  for (const float value : values) amax = formats::at_least(formats::magnitude_of(value), amax);
  return amax;
}

// The last group may be short.
template <class Body>
void for_each_group(std::span<float> values, std::size_t size, Body body) {
  for (std::size_t first = 0; first < values.size(); first += size) {
    body(values.subspan(first, std::min(size, values.size() - first)));
  }
}

void quantize_fp8(std::span<float> values, bool power_of_two) {
  const float scale = formats::fp8_activation_scale(amax_of(values), power_of_two);
  const float inverse = 1 / scale;
  for (float& value : values) value = formats::round_to_e4m3(value * inverse) * scale;
}

void quantize_mxfp8(std::span<float> values) {
  for_each_group(values, kMxfp8Group, [](std::span<float> group) {
    const float scale = formats::mxfp8_activation_scale(amax_of(group));
    for (float& value : group) value = formats::mxfp8_operand(value, scale);
  });
}

void quantize_nvfp4(std::span<float> values, float calibrated_scale) {
  const float row_scale = calibrated_scale != 0 ? calibrated_scale : formats::nvfp4_row_scale(amax_of(values));
  for_each_group(values, kNvfp4Group, [&](std::span<float> group) {
    const float scale = formats::nvfp4_group_scale(amax_of(group), row_scale);
    for (float& value : group) value = formats::nvfp4_operand(value, scale, row_scale) * row_scale;
  });
}

void quantize(const Quantizer& quantizer, std::span<float> values) {
  switch (quantizer.precision) {
    case Precision::kFP8: return quantize_fp8(values, quantizer.power_of_two_scales);
    case Precision::kMXFP8: return quantize_mxfp8(values);
    case Precision::kNVFP4: return quantize_nvfp4(values, quantizer.calibrated_scale);
    case Precision::kBF16:
    case Precision::kF16: return;
  }
}

void apply_given_scales(const Tokens& tokens, std::int64_t row, Precision precision, std::span<float> values) {
  const std::int64_t outer = tokens.capacity > 0 ? row / tokens.capacity : 0;
  const std::int64_t inner = row - (outer * tokens.capacity);
  std::int64_t index = 0;
  for_each_group(values, precision == Precision::kMXFP8 ? kMxfp8Group : kGivenFp8Group, [&](std::span<float> group) {
    const float scale = formats::load_float(tokens.scales, outer, inner, index++);
    for (float& value : group) value *= scale;
  });
}

}  // namespace

void input_operands(const Tokens& tokens, std::int64_t row, const Quantizer& quantizer, std::span<float> operands) {
  const std::span<float> values = operands.first(tokens.cols);
  load_row(tokens.x, row, 0, values);
  std::fill(operands.begin() + tokens.cols, operands.end(), 0.0F);
  if (tokens.x.dtype == DType::kE4M3) {
    apply_given_scales(tokens, row, quantizer.precision, values);
  } else {
    quantize(quantizer, values);
  }
}

void intermediate_operands(const Quantizer& quantizer, std::span<float> values) {
  if (quantizer.precision == Precision::kF16) {
    for (float& value : values) value = formats::f16_to_float(formats::float_to_f16(value));
  } else {
    for (float& value : values) value = formats::round_to_bf16(value);
  }
  quantize(quantizer, values);
}

}  // namespace moefuse::cpu
