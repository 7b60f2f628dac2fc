// The weight quantizers, bit for bit against their published rules.
#include <algorithm>
#include <cmath>
#include <span>

#include "formats/helpers.hpp"
#include "formats/list.hpp"
#include "moefuse/error.hpp"
#include "moefuse/quantized.hpp"
#include "reference/numbers.hpp"
#include "support/device_test.hpp"

namespace moefuse::test::formats_suite {
namespace {

using reference::kBf16;
using reference::kE2M1;
using reference::kE4M3;

MOEFUSE_DEVICE_SUITE(Quantize);
MOEFUSE_GPU_SUITE(QuantizeOnGpu);

constexpr int kExperts = 2;
constexpr int kRows = 130;
constexpr int kCols = 160;

// Rows span 26 binades, so that scales reach their subnormals and their floors, and some groups are zero.
Floats varied_weights() {
  Floats weights = values_of<float>(normal(DType::kF32, {kExperts, kRows, kCols}, Device::cpu(), 1, 0.02F));
  for (int i = 0; i < std::ssize(weights); ++i) {
    weights[i] = i / 32 % 17 == 3 ? 0 : std::ldexp(weights[i], (i / (kRows * kCols)) - (i / kCols % 26));
  }
  return weights;
}

Tensor on(Device device, const Floats& weights) {
  return tensor_of(weights, DType::kF32, {kExperts, kRows, kCols}, device);
}

float amax(const Floats& weights, int first, int count) {
  float largest = 0;
  for (const float weight : std::span(weights).subspan(first, count)) largest = std::max(largest, std::abs(weight));
  return largest;
}

double nibble(const Bytes& data, int index) { return kE2M1.decode((data[index / 2] >> (index % 2 * 4)) & 15); }

void expect_same_bits(const QuantizedTensor& a, const QuantizedTensor& b) {
  EXPECT_TRUE(values_of<std::uint8_t>(a.data) == values_of<std::uint8_t>(b.data));
  EXPECT_TRUE(values_of<std::uint8_t>(a.scales) == values_of<std::uint8_t>(b.scales));
  EXPECT_EQ(values_of<float>(a.global_scale), values_of<float>(b.global_scale));
}

TEST_P(Quantize, Nvfp4FollowsModelOpt) {
  const Floats weights = varied_weights();
  const QuantizedTensor result = quantize(on(device(), weights), Format::kNVFP4);
  const Bytes data = values_of<std::uint8_t>(result.data);
  const Bytes scales = values_of<std::uint8_t>(result.scales);
  const Floats globals = values_of<float>(result.global_scale);
  for (int e = 0; e < kExperts; ++e) ASSERT_EQ(globals[e], amax(weights, e * kRows * kCols, kRows * kCols) / 2688);
  for (int i = 0; i < std::ssize(weights); ++i) {
    const float global = globals[i / (kRows * kCols)];
    const float wanted = amax(weights, i / 16 * 16, 16) / (6 * global);
    const auto scale = static_cast<float>(wanted == 0 ? 1 : kE4M3.round(std::max(wanted, 0x1p-9F)));
    ASSERT_EQ(kE4M3.decode(scales[i / 16]), scale) << i;
    ASSERT_EQ(nibble(data, i), kE2M1.round(weights[i] / (scale * global))) << i;
  }
}

TEST_P(Quantize, Mxfp4RoundsItsScalesUp) {
  Floats weights = varied_weights();
  weights[0] = 1.2F;
  weights[32] = 2.7F;
  weights[64] = 5.5F;
  const QuantizedTensor result = quantize(on(device(), weights), Format::kMXFP4);
  const Bytes data = values_of<std::uint8_t>(result.data);
  const Bytes scales = values_of<std::uint8_t>(result.scales);
  for (int i = 0; i < std::ssize(weights); ++i) {
    const double exponent = std::max(std::ceil(std::log2(amax(weights, i / 32 * 32, 32) / 6.0)), -127.0);
    ASSERT_EQ(scales[i / 32], exponent + 127) << i;
    ASSERT_EQ(nibble(data, i), kE2M1.round(weights[i] / std::exp2(exponent))) << i;
  }
  const Floats back = values_of<float>(dequantize(result));
  EXPECT_EQ((Bytes{scales[0], scales[1], scales[2]}), (Bytes{125, 126, 127}));
  EXPECT_EQ((Floats{back[0], back[32], back[64]}), (Floats{1, 3, 6}));
}

TEST_P(Quantize, Fp8ScalesWholeAndPartialBlocks) {
  const Floats weights = varied_weights();
  for (const BlockShape block : {BlockShape{}, BlockShape::per_channel(), BlockShape{.rows = 1, .cols = 32}}) {
    const QuantizedTensor result = quantize(on(device(), weights), Format::kFP8, {.block = block});
    const int block_cols = block.cols == 0 ? kCols : block.cols;
    const int down = (kRows + block.rows - 1) / block.rows;
    const int across = (kCols + block_cols - 1) / block_cols;
    const auto block_of = [&](int i) {
      return (((i / (kRows * kCols) * down) + (i / kCols % kRows / block.rows)) * across) + (i % kCols / block_cols);
    };
    Floats scales(kExperts * down * across);
    for (int i = 0; i < std::ssize(weights); ++i)
      scales[block_of(i)] = std::max(scales[block_of(i)], std::abs(weights[i]));
    for (float& scale : scales) scale = scale == 0 ? 1 : scale / 448;
    ASSERT_EQ(values_of<float>(result.scales), scales);

    const Bytes data = values_of<std::uint8_t>(result.data);
    for (int i = 0; i < std::ssize(weights); ++i) {
      ASSERT_EQ(kE4M3.decode(data[i]), kE4M3.round(weights[i] / scales[block_of(i)])) << i;
    }
  }
}

// The nearest of NF3's levels under a scale.
double nearest_nf3(float weight, double scale) {
  double best = 0;
  for (const double magnitude : {0.1275, 0.3563, 0.6047, 1.0}) {
    const double value = kBf16.round(magnitude) * scale;
    if (best == 0 || std::abs(std::abs(weight) - value) < std::abs(std::abs(weight) - best)) best = value;
  }
  return kBf16.round(weight < 0 ? -best : best);
}

TEST_P(Quantize, Nf3TakesTheNearestLevelAndLosesNoGroup) {
  const Floats weights = varied_weights();
  const QuantizedTensor result = quantize(on(device(), weights), Format::kNF3);
  const Bytes scales = values_of<std::uint8_t>(result.scales);
  const Floats back = values_of<float>(dequantize(result));
  for (int i = 0; i < std::ssize(weights); ++i) {
    ASSERT_EQ(scales[i / 32] == 0, amax(weights, i / 32 * 32, 32) == 0) << i;
    ASSERT_EQ(back[i], nearest_nf3(weights[i], kE4M3.decode(scales[i / 32]))) << i;
  }
}

TEST_P(Quantize, Nf3BeatsScalingByTheLargestWeight) {
  const Tensor input = normal(DType::kF32, {1, 64, 256}, device(), 2, 0.02F);
  const Floats weights = values_of<float>(input);
  const Floats back = values_of<float>(dequantize(quantize(input, Format::kNF3)));
  double error = 0;
  double plain_error = 0;
  for (int i = 0; i < std::ssize(weights); ++i) {
    error += std::pow(back[i] - weights[i], 2);
    plain_error += std::pow(nearest_nf3(weights[i], kE4M3.round(amax(weights, i / 32 * 32, 32))) - weights[i], 2);
  }
  EXPECT_LT(error, 0.95 * plain_error);
}

TEST_P(Quantize, ReadsAnyFloatTypeAndStrides) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    const Tensor stored = normal(dtype, {2, 64, 24}, device(), 3);
    const TensorView weights = stored.view().transposed(1, 2);
    for (const Format format : formats::kFormats) {
      SCOPED_TRACE(to_string(format));
      expect_same_bits(quantize(weights, format), quantize(convert(weights, DType::kF32), format));
    }
    EXPECT_EQ(values_of<std::uint16_t>(quantize(weights, Quantized::plain(weights).format).data),
              values_of<std::uint16_t>(weights));
  }
}

TEST_P(Quantize, KeepsZerosAndEmptyTensors) {
  const Floats zeros(64);
  for (const Format format : formats::kFormats) {
    EXPECT_EQ(values_of<float>(dequantize(quantize(tensor_of(zeros, DType::kF32, {1, 2, 32}, device()), format))),
              zeros);
    EXPECT_EQ(dequantize(quantize(Tensor(DType::kF32, {0, 4, 32}, device()), format)).view().shape[2], 32);
  }
}

TEST_P(Quantize, NamesTheFirstWeightThatItCannotHold) {
  for (const Format format : formats::kFormats) {
    for (const float bad : {NAN, -INFINITY, 3.4e38F}) {
      Floats weights(kExperts * kRows * kCols, 1);
      weights[((kRows + 7) * kCols) + 45] = weights.back() = bad;
      EXPECT_TRUE(refused("expert 1, row 7, column 45", [&] { quantize(on(device(), weights), format); }));
    }
  }
  const Tensor large = tensor_of(Floats(32, 1e5F), DType::kF32, {1, 1, 32}, device());
  EXPECT_TRUE(refused("f16 holds up to 65504", [&] { quantize(large, Format::kF16); }));
  EXPECT_TRUE(refused("nf3 holds up to 448", [&] { quantize(large, Format::kNF3); }));
}

TEST_P(Quantize, RefusesBadArguments) {
  const Tensor weights = normal(DType::kF32, {1, 4, 48}, device(), 4);
  EXPECT_TRUE(refused("multiple of 32", [&] { quantize(weights, Format::kMXFP4); }));
  EXPECT_TRUE(refused("block is 0 x 128", [&] { quantize(weights, Format::kFP8, {.block = {.rows = 0}}); }));
  EXPECT_THROW(quantize(Tensor(DType::kI32, {1, 4, 32}, device()), Format::kFP8), TypeError);
  EXPECT_TRUE(refused("expected [1, 4, 48]", [&] {
    dequantize(quantize(weights, Format::kNVFP4), Tensor(DType::kF32, {1, 4, 32}, device()));
  }));
}

TEST_P(Quantize, WritesIntoTheCallersTensors) {
  std::vector<const void*> given;
  const auto allocate = [&](DType dtype, std::span<const std::int64_t> shape, Device where) {
    const auto owner = std::make_shared<Tensor>(dtype, shape, where);
    given.push_back(owner->view().data);
    return Tensor(owner->view(), owner);
  };
  const Tensor weights = normal(DType::kF32, {2, 4, 32}, device(), 5);
  const QuantizedTensor result = quantize(weights, Format::kNVFP4, {.allocate = allocate});
  const Quantized view = result;
  EXPECT_EQ(given, (std::vector{view.data.data, view.scales.data, view.global_scale.data}));
  expect_same_bits(result, quantize(weights, Format::kNVFP4));
}

TEST_P(QuantizeOnGpu, GivesTheBitsOfTheCpu) {
  for (const Tensor& weights :
       {on(Device::cpu(), varied_weights()), normal(DType::kF32, {3, 500, 2048}, Device::cpu(), 6, 0.02F)}) {
    for (const Format format : formats::kFormats) {
      SCOPED_TRACE(to_string(format));
      const QuantizedTensor on_gpu = quantize(copy_to(weights, device()), format);
      const QuantizedTensor on_cpu = quantize(weights, format);
      expect_same_bits(on_gpu, on_cpu);
      EXPECT_TRUE(values_of<std::uint32_t>(dequantize(on_gpu)) == values_of<std::uint32_t>(dequantize(on_cpu)));
    }
  }
}

TEST(Formats, HaveNamesAndSizes) {
  for (const Format format : formats::kFormats) EXPECT_EQ(parse_format(to_string(format)), format);
  EXPECT_TRUE(refused("'fp4'; expected bf16, f16, fp8", [] { parse_format("fp4"); }));
  EXPECT_EQ(bits_per_weight(Format::kBF16), 16);
  EXPECT_EQ(bits_per_weight(Format::kFP8), 8);
  EXPECT_EQ(bits_per_weight(Format::kMXFP4), 4.25);
  EXPECT_EQ(bits_per_weight(Format::kNVFP4), 4.5);
  EXPECT_EQ(bits_per_weight(Format::kNF3), 3.25);
}

}  // namespace
}  // namespace moefuse::test::formats_suite
