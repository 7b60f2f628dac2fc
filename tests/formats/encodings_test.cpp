// Every code of every encoding, against the oracle's definitions.
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "formats/activation_scales.hpp"
#include "formats/helpers.hpp"
#include "moefuse/quantized.hpp"
#include "reference/numbers.hpp"
#include "support/device_test.hpp"

namespace moefuse::test::formats_suite {
namespace {

using reference::FloatType;

MOEFUSE_DEVICE_SUITE(Encodings);

// Equal, sign of zero included, or both NaN.
bool same(float actual, double expected) {
  if (std::isnan(expected)) return std::isnan(actual);
  return std::bit_cast<std::uint32_t>(actual) == std::bit_cast<std::uint32_t>(static_cast<float>(expected));
}

// Each value of the type, each tie between neighbours, and the floats on both sides of those, in both signs.
Floats probes(const FloatType& type) {
  Floats values;
  const auto add_around = [&](double exact) {
    const auto value = static_cast<float>(exact);
    for (const float near : {std::nextafter(value, 0.0F), value, std::nextafter(value, INFINITY)}) {
      values.insert(values.end(), {near, -near});
    }
  };
  for (std::uint32_t code = 0;; ++code) {
    const double value = type.decode(code);
    const bool last = value == type.largest;
    add_around(value);
    add_around(value + ((last ? value - type.decode(code - 1) : type.decode(code + 1) - value) / 2));
    if (last) break;
  }
  add_around(std::numeric_limits<float>::max());
  return values;
}

Bytes every_byte() {
  Bytes bytes;
  for (int i = 0; i < 256; ++i) bytes.push_back(static_cast<std::uint8_t>(i));
  return bytes;
}

// 256 rows of one group each, made of `pattern` over and over, in which row r has the scale byte r.
Floats decode_under_every_scale(Format format, const Bytes& pattern, int group_bytes, Device device) {
  Bytes codes;
  while (std::ssize(codes) < 256 * group_bytes) codes.insert(codes.end(), pattern.begin(), pattern.end());
  const Tensor data = tensor_of(codes, DType::kU8, {1, 256, group_bytes}, device);
  const Tensor scales = tensor_of(every_byte(), DType::kU8, {1, 256, 1}, device);
  const Tensor global = format == Format::kNVFP4 ? tensor_of<float>({0.3F}, DType::kF32, {1}, device) : Tensor();
  return values_of<float>(dequantize({.format = format, .data = data, .scales = scales, .global_scale = global}));
}

const Bytes kAscendingNibbles{0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE};

TEST_P(Encodings, SixteenBitFloatsDecodeAndRound) {
  std::vector<std::uint16_t> codes(1 << 16);
  for (std::size_t code = 0; code < codes.size(); ++code) codes[code] = static_cast<std::uint16_t>(code);
  for (const auto& [dtype, type] : {std::pair(DType::kBF16, reference::kBf16), {DType::kF16, reference::kF16}}) {
    const Floats decoded = values_of<float>(convert(tensor_of(codes, dtype, {1 << 16}, device()), DType::kF32));
    for (const std::uint16_t code : codes) ASSERT_TRUE(same(decoded[code], type.decode(code))) << code;

    Floats inputs = probes(type);
    inputs.push_back(NAN);
    const auto rounded =
        values_of<std::uint16_t>(convert(tensor_of(inputs, DType::kF32, {std::ssize(inputs)}, device()), dtype));
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      ASSERT_TRUE(same(decoded[rounded[i]], type.round(inputs[i]))) << to_string(dtype) << " " << inputs[i];
    }
  }
}

TEST_P(Encodings, Fp8DecodesUnderEveryE8m0Scale) {
  const Tensor codes = tensor_of(every_byte(), DType::kU8, {1, 1, 256}, device());
  const Tensor scales = tensor_of(every_byte(), DType::kE8M0, {1, 256, 1}, device());
  TensorView rows = codes;
  rows.shape[1] = 256;
  rows.strides[1] = 0;
  const Floats values = values_of<float>(
      dequantize({.format = Format::kFP8, .data = rows, .scales = scales, .block = BlockShape::per_channel()}));
  for (int i = 0; i < 256 * 256; ++i) {
    ASSERT_TRUE(same(values[i], reference::kE4M3.decode(i % 256) * reference::decode_e8m0(i / 256))) << i;
  }
}

TEST_P(Encodings, Nvfp4DecodesUnderEveryScale) {
  const Floats values = decode_under_every_scale(Format::kNVFP4, kAscendingNibbles, 8, device());
  for (int i = 0; i < 256 * 16; ++i) {
    ASSERT_TRUE(same(values[i], reference::kE2M1.decode(i % 16) * reference::kE4M3.decode(i / 16) * 0.3F)) << i;
  }
  EXPECT_EQ(values[16 + 2], 0x1p-9F * 0.3F) << "the scale byte 0x01 is a subnormal";
}

TEST_P(Encodings, Mxfp4DecodesUnderEveryScale) {
  const Floats values = decode_under_every_scale(Format::kMXFP4, kAscendingNibbles, 16, device());
  for (int i = 0; i < 256 * 32; ++i) {
    ASSERT_TRUE(same(values[i], reference::kE2M1.decode(i % 16) * reference::decode_e8m0(i / 32))) << i;
  }
  EXPECT_EQ(values[2], 0x1p-127F) << "the scale byte 0x00 is not zero";
}

TEST_P(Encodings, Nf3DecodesUnderEveryScale) {
  constexpr std::array kLevels{-1.0, -0.6047, -0.3563, -0.1275, 0.1275, 0.3563, 0.6047, 1.0};
  const Floats values = decode_under_every_scale(Format::kNF3, {0x88, 0xC6, 0xFA}, 12, device());
  for (int i = 0; i < 256 * 32; ++i) {
    const double level = reference::kBf16.round(kLevels[i % 8]);
    ASSERT_TRUE(same(values[i], reference::kBf16.round(level * reference::kE4M3.decode(i / 32)))) << i;
  }
}

// Each group holds one probe beside the type's largest value, which makes the group's scale 1.
TEST_P(Encodings, QuantizersRoundTiesToEven) {
  for (const auto& [format, type] : {std::pair(Format::kFP8, reference::kE4M3), {Format::kMXFP4, reference::kE2M1}}) {
    Floats weights;
    for (const float probe : probes(type)) {
      if (std::abs(probe) > type.largest) continue;
      weights.push_back(probe);
      weights.insert(weights.end(), 31, static_cast<float>(type.largest));
    }
    const Tensor input = tensor_of(weights, DType::kF32, {1, 1, std::ssize(weights)}, device());
    const Floats rounded = values_of<float>(dequantize(quantize(input, format)));
    for (std::size_t i = 0; i < weights.size(); i += 32) {
      ASSERT_TRUE(same(rounded[i], type.round(weights[i]))) << to_string(format) << " " << weights[i];
    }
  }
}

TEST(NarrowFloats, Saturate) {
  for (const float probe : probes(reference::kE4M3)) {
    ASSERT_TRUE(same(formats::round_to_e4m3(probe), reference::kE4M3.round(probe))) << probe;
  }
  for (const float probe : probes(reference::kE2M1)) {
    ASSERT_TRUE(same(formats::e2m1_to_float(formats::float_to_e2m1(probe)), reference::kE2M1.round(probe))) << probe;
  }
  EXPECT_TRUE(std::isnan(formats::round_to_e4m3(NAN)));
}

TEST(ActivationScales, FollowTheirRules) {
  EXPECT_EQ(formats::fp8_activation_scale(0, false), 1e-4F * (1 / 448.0F));
  EXPECT_EQ(formats::fp8_activation_scale(448, true), 1);
  EXPECT_EQ(formats::fp8_activation_scale(450, true), 2);
  EXPECT_EQ(formats::mxfp8_activation_scale(0), 0x1p-126F);
  EXPECT_EQ(formats::mxfp8_activation_scale(100), 0.25F);
  EXPECT_EQ(formats::mxfp8_operand(100, 0.25F), 96);
  EXPECT_EQ(formats::nvfp4_group_scale(6.4F, 0.5F), 2.25F);
  EXPECT_EQ(formats::nvfp4_operand(-3.5F, 2.25F, 0.5F), -6.75F);
  EXPECT_EQ(formats::nvfp4_operand(1, 0, 0.5F), 0);
  EXPECT_TRUE(std::isnan(formats::nvfp4_operand(NAN, 0, 0.5F)));
  EXPECT_TRUE(std::isnan(formats::mxfp8_operand(NAN, 1)));
}

}  // namespace
}  // namespace moefuse::test::formats_suite
