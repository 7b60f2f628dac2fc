// Configuring a bank and loading weights into it.
#include <limits>

#include "layer/small_layer.hpp"
#include "layer/staging.hpp"
#include "moefuse/error.hpp"
#include "support/device_test.hpp"

namespace moefuse::test::layer {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr ExpertsConfig kFp8{.format = Format::kFP8, .experts = 4, .hidden = 128, .intermediate = 128};

void expect_unsupported(std::string_view reason, const std::function<void(ExpertsConfig&)>& edit) {
  ExpertsConfig config = kFp8;
  edit(config);
  EXPECT_NE(why_unsupported(config).value_or("").find(reason), std::string::npos) << reason;
  expect_refusal(reason, [&] { Experts(config, Device::cpu()); });
}

TEST(BankConfig, RefusesWhatIsPastALimit) {
  expect_unsupported("experts is 0, but must be from 1 to 2048", [](auto& c) { c.experts = 0; });
  expect_unsupported("experts is 2049", [](auto& c) { c.experts = 2049; });
  expect_unsupported("hidden size is 32776, but must be from 8 to 32768", [](auto& c) { c.hidden = 32776; });
  expect_unsupported("intermediate size is 100, but must be a multiple of 8", [](auto& c) { c.intermediate = 100; });
  expect_unsupported("hidden size is 48, but must be a multiple of 32 for mxfp4", [](auto& c) {
    c.format = Format::kMXFP4;
    c.hidden = 48;
  });
  EXPECT_FALSE(why_unsupported({.experts = kMaxExperts, .hidden = kMaxWidth, .intermediate = kMaxWidth}));
}

TEST(BankConfig, RefusesBadOptions) {
  expect_unsupported("precision is nvfp4, but fp8 weights run with fp8 or bf16",
                     [](auto& c) { c.options.precision = Precision::kNVFP4; });
  expect_unsupported("scale block is 16x128", [](auto& c) { c.block.rows = 16; });
  expect_unsupported("scale block is 128x32", [](auto& c) { c.block.cols = 32; });
  expect_unsupported("block_offset is 128, but must be a multiple of 8", [](auto& c) { c.block_offset = 128; });
  expect_unsupported("block_offset is 32, but must be 0", [](auto& c) {
    c.block = BlockShape::per_channel();
    c.block_offset = 32;
  });
  expect_unsupported("activation.limit is 0, but must be positive", [](auto& c) { c.options.activation.limit = 0; });
  expect_unsupported("activation.beta is nan, but must be finite", [](auto& c) { c.options.activation.beta = kNaN; });
  expect_unsupported("SiTU divides", [](auto& c) { c.options.activation = {Activation::Kind::kSiTU, 0}; });
  expect_unsupported("input_scale is -1", [](auto& c) { c.options.input_scale = -1; });
  expect_unsupported("format is 99", [](auto& c) { c.format = Format{99}; });
  expect_unsupported("99 is no precision", [](auto& c) { c.options.precision = Precision{99}; });
  expect_unsupported("activation.kind is 99", [](auto& c) { c.options.activation.kind = Activation::Kind{99}; });
}

TEST(BankConfig, SupportsExactlyTheDocumentedPrecisions) {
  std::string supported;
  for (const char* format : {"bf16", "f16", "fp8", "mxfp4", "nvfp4", "nf3"}) {
    for (const char* precision : {"bf16", "f16", "fp8", "mxfp8", "nvfp4"}) {
      ExpertsConfig config = kFp8;
      config.format = parse_format(format);
      config.options.precision = parse_precision(precision);
      if (!why_unsupported(config)) supported += fmt::format("{}/{} ", format, to_string(config.precision()));
    }
  }
  EXPECT_EQ(supported,
            "bf16/bf16 f16/f16 fp8/bf16 fp8/fp8 mxfp4/bf16 mxfp4/fp8 mxfp4/mxfp8 nvfp4/bf16 nvfp4/nvfp4 nf3/bf16 ");
  expect_refusal("precision is \"int8\", but must be bf16, f16, fp8, mxfp8 or nvfp4", [] { parse_precision("int8"); });
}

MOEFUSE_DEVICE_SUITE(BankLoad);

// After `edit`, loading throws `message` and changes no packed byte; the next call works.
void expect_load_refusal(SmallLayer& layer, std::string_view message, const std::function<void(ExpertWeights&)>& edit) {
  ExpertWeights weights = layer.pool.experts(layer.experts.config().format, 4, 128, 128);
  edit(weights);
  const std::vector<std::uint8_t> before = bytes_of(layer.experts.packed());
  expect_refusal(message, [&] { layer.experts.load(0, weights); });
  EXPECT_TRUE(bytes_of(layer.experts.packed()) == before) << message;
  EXPECT_TRUE(layer.works(layer.call)) << "after: " << message;
}

TEST_P(BankLoad, RefusesWeightsThatDoNotFit) {
  SmallLayer layer(device());
  Pool& pool = layer.pool;
  expect_load_refusal(layer, "gate is missing", [](auto& w) { w.gate.reset(); });
  expect_load_refusal(layer, "down is in nvfp4, but the bank is in bf16",
                      [&](auto& w) { w.down = pool.matrix(Format::kNVFP4, 4, 128, 128); });
  expect_load_refusal(layer, "down holds [4, 128, 64] weights, but must hold [E = 4, H = 128, I = 128]",
                      [](auto& w) { w.down = w.down.slice_cols(0, 64); });
  expect_load_refusal(layer, "gate holds [3, 128, 128]", [](auto& w) { w.gate = w.gate->slice_experts(0, 3); });
  expect_load_refusal(layer, "up_bias is given, but the bank was configured without has_bias",
                      [&](auto& w) { w.up_bias = pool.normal(DType::kF32, {4, 128}); });
  expect_load_refusal(layer, "alpha has shape [3], but must be [E = 4]",
                      [&](auto& w) { w.alpha = pool.floats({1, 1, 1}); });
  expect_load_refusal(layer, "packed overlaps up", [&](auto& w) {
    w.up.data = reshaped(retyped(layer.experts.packed(), DType::kBF16), {4, 128, 128});
  });
  expect_refusal("cannot load 4 experts from first_expert 1: the bank has 4",
                 [&] { layer.experts.load(1, layer.weights); });
  expect_refusal("first_expert -1", [&] { layer.experts.load(-1, layer.weights); });
  expect_refusal("a gate is given, but ReLU2 has none",
                 [&] { Experts(layer.weights, {.activation = {.kind = Activation::Kind::kReLU2}}); });
}

TEST_P(BankLoad, RefusesBadValues) {
  SmallLayer layer(device());
  Pool& pool = layer.pool;
  expect_load_refusal(layer, "limit of expert 2 is 0", [&](auto& w) { w.limit = pool.floats({7, 7, 0, 7}); });
  expect_load_refusal(layer, "alpha of expert 0 is nan", [&](auto& w) { w.alpha = pool.floats({kNaN, 1, 1, 1}); });
  expect_load_refusal(layer, "down_input_scale of expert 3 is -1",
                      [&](auto& w) { w.down_input_scale = pool.floats({1, 1, 1, -1}); });
  expect_load_refusal(layer, "expert 3", [&](auto& w) {
    const MutableView last = retyped(w.down.data.slice(0, 3, 1).slice(1, 127, 1).slice(2, 127, 1), DType::kBF16);
    copy(reshaped(retyped(pool.dirty_bytes(2), DType::kBF16), {1, 1, 1}), last);
  });

  ExpertWeights biased = layer.weights;
  biased.down_bias = reshaped(retyped(pool.dirty_bytes(4 * 128 * 2), DType::kBF16), {4, 128});
  expect_refusal("down_bias of expert 0 is", [&] { Experts{biased}; });
}

TEST_P(BankLoad, RefusesShardsThatCutScaleBlocksBadly) {
  SmallLayer layer(device(), Format::kFP8);
  const Quantized tall = layer.pool.matrix(Format::kFP8, 4, 256, 128);
  const Quantized wide = layer.pool.matrix(Format::kFP8, 4, 128, 256);
  expect_load_refusal(layer, "rows 96 to 127 of gate cross a scale block",
                      [&](auto& w) { w.gate = tall.slice_rows(8, 128); });
  expect_load_refusal(layer, "of down cross a scale block", [&](auto& w) { w.down = tall.slice_rows(16, 128); });
  expect_load_refusal(layer, "up starts at column 64", [&](auto& w) { w.up = wide.slice_cols(64, 128); });
  expect_load_refusal(layer, "down starts 64 columns into a scale block, but the bank's block_offset is 0",
                      [&](auto& w) { w.down = wide.slice_cols(64, 128); });
  expect_load_refusal(layer, "up has scale blocks of 1x0, but the bank's are 128x128",
                      [&](auto& w) { w.up = layer.pool.matrix(Format::kFP8, 4, 128, 128, BlockShape::per_channel()); });

  const ExpertWeights shard{
      .gate = tall.slice_rows(8, 128), .up = tall.slice_rows(8, 128), .down = wide.slice_cols(8, 128)};
  EXPECT_EQ(Experts(shard).config().block_offset, 8);
}

TEST_P(BankLoad, FillsCallersMemoryExpertByExpertFromTheHost) {
  SmallLayer layer(device(), Format::kNVFP4);
  const ExpertsConfig config = layer.experts.config();
  const auto bytes = static_cast<std::int64_t>(packed_bytes(config, device()));
  const MutableView memory = layer.pool.empty(DType::kU8, {4, bytes + 256});
  expect_refusal("packed has shape", [&] { Experts(config, memory); });
  expect_refusal("each row must start at a multiple of", [&] { Experts(config, memory.slice(1, 16, bytes)); });

  Pool host(Device::cpu());
  layer.weights = host.experts(Format::kNVFP4, 4, 128, 128);
  layer.experts = Experts(config, memory.slice(1, 128, bytes));
  for (const int expert : {2, 0, 3, 1}) layer.experts.load(expert, layer.weights.slice_experts(expert, 1));
  layer.experts.load(4, layer.weights.slice_experts(0, 0));
  EXPECT_TRUE(layer.works(layer.call));
}

MOEFUSE_GPU_SUITE(GpuBank);

TEST_P(GpuBank, StagesBatchesThroughOneBuffer) {
  Pool host(Device::cpu());
  ExpertWeights weights = host.experts(Format::kBF16, 5, 64, 32);
  weights.down.data = host.normal(DType::kBF16, {5, 32, 64}).transposed(1, 2);
  weights.up_bias = host.normal(DType::kF32, {5, 32});
  moefuse::layer::Staging staging(weights, {device()}, /*budget=*/30000);
  ASSERT_EQ(staging.batches(), 3);
  const void* buffer = staging.fetch(0).up.data.data;
  EXPECT_EQ(staging.fetch(1).up.data.data, buffer);
  for (const int batch : {2, 0, 1}) {
    const ExpertWeights& staged = staging.fetch(batch);
    const ExpertWeights source = weights.slice_experts(2 * batch, batch == 2 ? 1 : 2);
    EXPECT_EQ(staged.down.data.device, device());
    EXPECT_TRUE(bytes_of(staged.down.data) == bytes_of(source.down.data));
    EXPECT_TRUE(bytes_of(staged.up_bias) == bytes_of(source.up_bias));
  }
}

TEST_P(GpuBank, ChecksEveryBatchBeforePackingAny) {
  Pool host(Device::cpu());
  const MutableView values = host.normal(DType::kBF16, {25, 1024, 1024}, 0.03F);  // three batches
  const Quantized matrix = Quantized::plain(values);
  const ExpertWeights weights{.gate = matrix, .up = matrix, .down = matrix};
  Experts experts(ExpertsConfig::of(weights), device());
  experts.load(0, weights);

  Pool pool(device());
  const Input x{.values = pool.normal(DType::kBF16, {3, 1024})};
  const Routes routes{reshaped(pool.ints({0, 12, 24}), {3, 1}), pool.normal(DType::kF32, {3, 1})};
  const reference::Bank bank{.weights = weights};
  const reference::Expected expected = reference::forward({&bank, 1}, x, routes);

  copy(host.normal(DType::kBF16, {25, 1024, 1024}), values);
  static_cast<std::uint16_t*>(values.data)[12 * values.strides[0]] = 0xFFFF;
  expect_refusal("expert 12", [&] { experts.load(0, weights); });
  const MutableView out = pool.empty(DType::kBF16, {3, 1024});
  experts.forward(x, routes, out);
  EXPECT_TRUE(agrees(out, expected));
}

TEST_P(GpuBank, WorksAfterRunningOutOfMemory) {
  const SmallLayer layer(device());
  const ExpertsConfig huge{.experts = kMaxExperts, .hidden = kMaxWidth, .intermediate = kMaxWidth};
  EXPECT_THROW(Experts(huge, device()), OutOfMemory);
  EXPECT_TRUE(layer.works(layer.call));
}

}  // namespace
}  // namespace moefuse::test::layer
