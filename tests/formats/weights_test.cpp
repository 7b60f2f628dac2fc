// Layouts and slices of quantized weights, and the checks on them.
#include "core/weights.hpp"

#include <cmath>

#include "formats/helpers.hpp"
#include "formats/list.hpp"
#include "support/device_test.hpp"

namespace moefuse::test::formats_suite {
namespace {

MOEFUSE_DEVICE_SUITE(WeightLayouts);
MOEFUSE_DEVICE_SUITE(BadWeights);

QuantizedTensor random_weights(Format format, Device device, BlockShape block = {}) {
  return quantize(normal(DType::kF32, {3, 200, 416}, device, 1), format, {.block = block});
}

// Every slice, and a slice of a slice, must hold the same part of the whole's values.
void expect_slices_agree(const Quantized& weights) {
  const Tensor dequantized = dequantize(weights);
  const TensorView whole = dequantized;
  const auto agrees = [](const Quantized& part, const TensorView& expected) {
    return values_of<float>(dequantize(part)) == values_of<float>(expected);
  };
  EXPECT_TRUE(agrees(weights.slice_experts(1, 2), whole.slice(0, 1, 2)));
  EXPECT_TRUE(agrees(weights.slice_rows(0, 96), whole.slice(1, 0, 96)));
  EXPECT_TRUE(agrees(weights.slice_rows(200, 0), whole.slice(1, 200, 0)));
  EXPECT_TRUE(agrees(weights.slice_cols(192, 192), whole.slice(2, 192, 192)));
  EXPECT_TRUE(agrees(weights.slice_cols(96, 320).slice_rows(5, 90, 2).slice_cols(64, 128).slice_rows(30, 20, 3),
                     whole.slice(1, 65, 20, 6).slice(2, 160, 128)));

  const auto halves_are = [&](GateUpOrder order, const TensorView& gate, const TensorView& up) {
    const auto halves = split_gate_up(weights, order);
    return agrees(halves.first, gate) && agrees(halves.second, up);
  };
  EXPECT_TRUE(halves_are(GateUpOrder::kGateFirst, whole.slice(1, 0, 100), whole.slice(1, 100, 100)));
  EXPECT_TRUE(halves_are(GateUpOrder::kUpFirst, whole.slice(1, 100, 100), whole.slice(1, 0, 100)));
  EXPECT_TRUE(halves_are(GateUpOrder::kInterleaved, whole.slice(1, 0, 100, 2), whole.slice(1, 1, 100, 2)));
}

TEST_P(WeightLayouts, SlicesKeepTheirValues) {
  for (const Format format : formats::kFormats) {
    SCOPED_TRACE(to_string(format));
    expect_slices_agree(random_weights(format, device()));
  }
  expect_slices_agree(random_weights(Format::kFP8, device(), BlockShape::per_channel()));
}

TEST_P(WeightLayouts, AShardHoldsOnlyItsOwnScales) {
  const QuantizedTensor weights = random_weights(Format::kFP8, device());
  const Quantized shard = weights.view().slice_cols(192, 192);
  EXPECT_EQ(shard.scales.shape[2], 2);
  EXPECT_EQ(shard.origin.col, 64);
}

TEST_P(WeightLayouts, SwizzledScalesMeanTheSame) {
  for (const Format format : {Format::kNVFP4, Format::kMXFP4}) {
    const QuantizedTensor plain = random_weights(format, device());
    const std::int64_t cols = plain.scales.view().shape[2];
    const std::int64_t padded_cols = (cols + 3) / 4 * 4;
    const Tensor padded =
        tensor_of(Bytes(3 * 256 * padded_cols, 0xFF), DType::kU8, {3, 256, padded_cols}, Device::cpu());
    TensorView scale_bytes = plain.scales;
    scale_bytes.dtype = DType::kU8;
    copy(scale_bytes, padded.view().slice(1, 0, 200).slice(2, 0, cols));

    // Each band of 128 rows, seen as [4, 32, cols / 4, 4], is stored as [cols / 4, 32, 4, 4].
    const Tensor tiled(DType::kU8, {3, 256, padded_cols}, device());
    for (int band = 0; band < 3 * 2; ++band) {
      const std::int64_t first = band * 128 * padded_cols;
      const auto from =
          TensorView::dense(&padded.values<std::uint8_t>()[first], DType::kU8, {4, 32, padded_cols / 4, 4});
      copy(from.transposed(0, 2), MutableView::dense(static_cast<std::uint8_t*>(tiled.view().data) + first, DType::kU8,
                                                     {padded_cols / 4, 32, 4, 4}, device()));
    }
    Quantized swizzled = plain;
    swizzled.scales = tiled;
    swizzled.scale_layout = ScaleLayout::kSwizzled128x4;
    EXPECT_TRUE(values_of<float>(dequantize(swizzled)) == values_of<float>(dequantize(plain)));
    expect_slices_agree(swizzled);
  }
}

TEST_P(WeightLayouts, Nf3MayComeUnpackedWithFloatScales) {
  Bytes codes(64);
  for (std::size_t i = 0; i < codes.size(); ++i) codes[i] = i % 8;
  const Tensor data = tensor_of(codes, DType::kU8, {1, 1, 64}, device());
  const Tensor scales = tensor_of<float>({1, -2}, DType::kF32, {1, 1, 2}, device());
  const Quantized weights{.format = Format::kNF3, .data = data, .scales = scales, .unpacked_codes = true};
  const Floats values = values_of<float>(dequantize(weights.slice_cols(32, 32)));
  EXPECT_EQ((Floats{values[0], values[4], values[31]}), (Floats{2, -0.255859375F, -2}));
}

TEST(FusedBias, SplitsLikeItsWeights) {
  const Tensor bias = tensor_of<float>({0, 1, 2, 3}, DType::kF32, {1, 4}, Device::cpu());
  EXPECT_EQ(values_of<float>(split_gate_up(bias, GateUpOrder::kUpFirst).first), (Floats{2, 3}));
  EXPECT_EQ(values_of<float>(split_gate_up(bias, GateUpOrder::kInterleaved).second), (Floats{1, 3}));
  EXPECT_FALSE(split_gate_up(TensorView{}, GateUpOrder::kGateFirst).first.present());
  EXPECT_TRUE(refused("3 channels", [&] { split_gate_up(bias.view().slice(1, 0, 3), GateUpOrder::kGateFirst); }));
}

TEST(Describe, NamesWhatIsWrong) {
  const QuantizedTensor nvfp4 = random_weights(Format::kNVFP4, Device::cpu());
  const auto refuses = [](Quantized weights, const std::string& text, const std::function<void(Quantized&)>& spoil) {
    spoil(weights);
    return refused(text, [&] { core::describe(weights, "up"); });
  };
  EXPECT_TRUE(refuses(nvfp4, "up.scales is missing", [](Quantized& q) { q.scales = {}; }));
  EXPECT_TRUE(refuses(nvfp4, "up.global_scale is missing", [](Quantized& q) { q.global_scale = {}; }));
  EXPECT_TRUE(refuses(nvfp4, "expected [3]", [](Quantized& q) { q.global_scale.shape[0] = 1; }));
  EXPECT_TRUE(refuses(nvfp4, "up.scales has type F32", [](Quantized& q) { q.scales.dtype = DType::kF32; }));
  EXPECT_TRUE(refuses(nvfp4, "up.scales is on cuda:0", [](Quantized& q) { q.scales.device = Device::cuda(); }));
  EXPECT_TRUE(refuses(nvfp4, "expected [3, 200, 26]", [](Quantized& q) { q.scales.shape[2] = 13; }));
  EXPECT_TRUE(refuses(nvfp4, "expected [E, N, K]", [](Quantized& q) { q.data.rank = 2; }));
  EXPECT_TRUE(refuses(nvfp4, "whole groups of 16", [](Quantized& q) { q.data.shape[2] = 204; }));
  EXPECT_TRUE(refuses(nvfp4, "null pointer", [](Quantized& q) { q.data.data = nullptr; }));
  EXPECT_TRUE(refuses(nvfp4, "at least [3, 201, 26]", [](Quantized& q) { q.origin.row = 1; }));
  EXPECT_TRUE(refuses(nvfp4, "multiple of 16", [](Quantized& q) { q.origin.col = 8; }));
  EXPECT_TRUE(refuses(nvfp4, "up.origin", [](Quantized& q) { q.origin.row_step = 0; }));
  EXPECT_TRUE(refuses(nvfp4, "padded", [](Quantized& q) { q.scale_layout = ScaleLayout::kSwizzled128x4; }));
  EXPECT_TRUE(refuses(nvfp4, "up.unpacked_codes", [](Quantized& q) { q.unpacked_codes = true; }));
  EXPECT_TRUE(refuses(nvfp4, "nf3 weights have none", [](Quantized& q) { q.format = Format::kNF3; }));
  EXPECT_TRUE(refused("multiples of 16", [&] { return nvfp4.view().slice_cols(8, 16); }));

  // Scales for smaller blocks than were named would be read without a fault, and give wrong weights.
  const QuantizedTensor fp8 = random_weights(Format::kFP8, Device::cpu(), {.rows = 32, .cols = 32});
  EXPECT_TRUE(refuses(fp8, "expected [3, 2, 4]", [](Quantized& q) { q.block = {}; }));
  EXPECT_TRUE(refuses(fp8, "up.block is 0 x 32", [](Quantized& q) { q.block.rows = 0; }));
}

void check(const Quantized& weights) {
  core::refuse_bad_weights(core::describe(weights, "down"), "down", {.device = weights.data.device}, 10);
}

// Overwrites one element of a tensor [E, N, K].
template <class T>
void poke(const Tensor& tensor, int expert, int row, int col, T value) {
  const MutableView element = tensor.view().slice(0, expert, 1).slice(1, row, 1).slice(2, col, 1);
  copy(TensorView::dense(&value, element.dtype, {1, 1, 1}), element);
}

TEST_P(BadWeights, TheQuantizersMakeNone) {
  for (const Format format : formats::kFormats) EXPECT_NO_THROW(check(random_weights(format, device())));
}

TEST_P(BadWeights, TheFirstThatIsNotFiniteIsNamed) {
  const auto names_it = [&](Format format, auto code) {
    const QuantizedTensor weights = random_weights(format, device());
    poke(weights.data, 2, 0, 0, code);
    poke(weights.data, 1, 199, 415, code);
    return refused("down: the weight at expert 11, row 199, column 415", [&] { check(weights); });
  };
  EXPECT_TRUE(names_it(Format::kBF16, std::uint16_t{0xFFC0}));
  EXPECT_TRUE(names_it(Format::kBF16, std::uint16_t{0x7F80}));
  EXPECT_TRUE(names_it(Format::kF16, std::uint16_t{0xFC00}));
  EXPECT_TRUE(names_it(Format::kFP8, std::uint8_t{0xFF}));
}

TEST_P(BadWeights, ScalesMayBeNegativeOrZeroButNotNan) {
  for (const Format format : {Format::kNVFP4, Format::kMXFP4, Format::kNF3}) {
    const QuantizedTensor weights = random_weights(format, device());
    poke(weights.scales, 0, 1, 2, std::uint8_t{0xB8});
    poke(weights.scales, 0, 2, 2, static_cast<std::uint8_t>(format == Format::kMXFP4 ? 100 : 0));
    EXPECT_NO_THROW(check(weights));
    poke(weights.scales, 2, 5, 10, std::uint8_t{0xFF});
    EXPECT_TRUE(refused(format == Format::kNVFP4 ? "row 5, column 160" : "row 5, column 320", [&] { check(weights); }));
  }
  const QuantizedTensor fp8 = random_weights(Format::kFP8, device());
  poke(fp8.scales, 0, 0, 0, -1.0F);
  poke(fp8.scales, 0, 0, 1, 0.0F);
  poke(fp8.scales, 0, 1, 3, NAN);
  EXPECT_NO_THROW(check(fp8.view().slice_cols(0, 384)));
  EXPECT_TRUE(refused("expert 10, row 128, column 8 ", [&] { check(fp8.view().slice_cols(376, 40)); }));
}

TEST_P(BadWeights, Mxfp4IsJudgedByItsValuesAndNotItsScales) {
  const Tensor data = tensor_of(Bytes(32), DType::kU8, {1, 1, 32}, device());
  const Tensor scales = tensor_of<std::uint8_t>({254, 127}, DType::kE8M0, {1, 1, 2}, device());
  const Quantized weights{.format = Format::kMXFP4, .data = data, .scales = scales};
  poke(data, 0, 0, 1, std::uint8_t{0x30});   // 1.5 x 2^127
  poke(data, 0, 0, 16, std::uint8_t{0x88});  // two negative zeros
  EXPECT_NO_THROW(check(weights));
  poke(data, 0, 0, 31, std::uint8_t{0x10});
  EXPECT_TRUE(refused("column 32 is in a non-zero group whose scale is more than 2^126", [&] { check(weights); }));
  poke(scales, 0, 0, 1, std::uint8_t{128});
  EXPECT_NO_THROW(check(weights));
  poke(data, 0, 0, 1, std::uint8_t{0x40});  // 2 x 2^127
  EXPECT_TRUE(refused("column 3 is NaN, has a NaN scale or is too large for BF16", [&] { check(weights); }));
}

TEST_P(BadWeights, UnpackedNf3MustBePackable) {
  const Tensor data = tensor_of(Bytes(64, 7), DType::kU8, {1, 1, 64}, device());
  const Tensor scales = tensor_of<float>({0x1p-9F, -448}, DType::kF32, {1, 1, 2}, device());
  const Quantized weights{.format = Format::kNF3, .data = data, .scales = scales, .unpacked_codes = true};
  EXPECT_NO_THROW(check(weights));
  poke(scales, 0, 0, 1, 0.3F);
  EXPECT_TRUE(refused("column 32 has a scale that E4M3 cannot hold", [&] { check(weights); }));
  poke(data, 0, 0, 9, std::uint8_t{8});
  EXPECT_TRUE(refused("column 9 has a code above 7", [&] { check(weights); }));
}

}  // namespace
}  // namespace moefuse::test::formats_suite
