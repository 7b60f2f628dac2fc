// Widths, shards, scales and clamps that some path might get wrong while the common one is right.
#include "faults/unit_layer.hpp"
#include "support/device_test.hpp"
#include "support/random_bank.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(WeightFault);

// Nemotron's width and its tensor-parallel shards.
TEST_P(WeightFault, NoTileFitsTheWidth) {
  for (const Recipe& recipe : device().is_cuda() ? all_recipes() : default_recipes()) {
    const BankCase ungated{
        .recipe = recipe, .experts = 1, .intermediate = 1856, .activation = {.kind = Activation::Kind::kReLU2}};
    Problem dense = make_problem({.banks = {ungated}, .tokens = 3, .top_k = 1, .hidden = 2688});
    const ExpertWeights whole = dense.banks[0].weights;
    for (const int width : {1856, 928, 464, 232}) {
      if (width % recipe.alignment() != 0) continue;
      const Problem unit =
          unit_layer({.banks = {{.recipe = recipe, .experts = 3, .intermediate = width}}, .tokens = 3, .hidden = 2688});
      EXPECT_TRUE(is_everywhere(Runner(unit, device()).run(), kUnitResult)) << unit.description;
      dense.banks[0].weights = shard_of(whole, 1856 - width, width);
      EXPECT_TRUE(meets_contract(dense, device())) << "the last " << width << " channels";
    }
  }
}

TEST_P(WeightFault, ShardCutsAScaleBlock) {
  constexpr int kRanks = 8;
  for (const Precision precision : {Precision::kBF16, Precision::kFP8}) {
    for (const int width : {192, 96}) {
      const BankCase bank{.recipe = {Format::kFP8, precision}, .experts = 2, .intermediate = kRanks * width};
      Problem problem = make_problem({.banks = {bank}, .hidden = 256, .f32_out = true});
      const reference::Expected unquantized = problem.expected({}, false);
      const ExpertWeights whole = problem.banks[0].weights;
      reference::Matrix sum(unquantized.values.rows(), unquantized.values.cols());
      for (int rank = 0; rank < kRanks; ++rank) {
        problem.banks[0].weights = shard_of(whole, rank * width, width);
        const Tensor out = Runner(problem, device()).run();
        EXPECT_TRUE(agrees(problem, out, problem.expected())) << "rank " << rank;
        std::ranges::transform(sum.values(), out.values<float>(), sum.values().begin(), std::plus());
      }
      const double bound = precision == Precision::kFP8 ? reference::kFp8LayerBound : problem.bounds().whole;
      EXPECT_LE(reference::compare(sum, unquantized, {}).whole, bound) << problem.description;
    }
  }
}

// The Decoding suite sweeps every code and scale.
TEST_P(WeightFault, SubnormalScaleIsDecodedAsNormal) {
  for (const Recipe& recipe : recipes_in({Format::kNVFP4})) {
    const Problem problem = unit_layer(unit_case(recipe));
    TensorView bytes = problem.banks[0].weights.down.scales;
    bytes.dtype = DType::kU8;
    edit_elements(bytes, [](const Extents&, double) { return 0x01; });  // 2^-9 where there was 448
    EXPECT_TRUE(is_everywhere(Runner(problem, device()).run(), kUnitResult * 0x1p-9 / 448)) << problem.description;
  }
}

TEST_P(WeightFault, ScaleTooSmallClipsTheMaximum) {
  const std::vector<double> maxima{1.2, 2.7, 5.5};
  const Tensor floats =
      tensor_from(DType::kF32, {1, 1, 96}, [&](std::int64_t i) { return i % 32 == 0 ? maxima[i / 32] : 0; });
  const QuantizedTensor weights = quantize(copy_to(floats, device()), Format::kMXFP4);
  EXPECT_TRUE(same_bits(weights.scales, tensor_of(DType::kE8M0, {1, 1, 3}, {0.25, 0.5, 1})));
  EXPECT_TRUE(same_bits(dequantize(weights).view().slice(2, 0, 3, 32), tensor_of(DType::kF32, {1, 1, 3}, {1, 3, 6})));
}

TEST_P(WeightFault, SmallRowIsRoundedAwayWhenFoldedIntoFp8) {
  for (const Recipe& recipe : recipes_in({Format::kMXFP4})) {
    Problem problem = unit_layer(unit_case(recipe));
    std::vector<double> row(64);
    row.back() = 0x20;  // the last weight is 1
    Quantized& up = problem.banks[0].weights.up;
    up.data = problem.keep(tensor_of(DType::kU8, {4, 128, 64}, row));
    up.scales = problem.keep(
        tensor_from(DType::kU8, {4, 128, 4}, [](std::int64_t i) { return i / 4 % 128 == 127 ? 113 : 127; }));
    EXPECT_TRUE(is_everywhere(Runner(problem, device()).run(), 1.068e-4)) << problem.description;
  }
}

TEST_P(WeightFault, OnePathDropsTheClamp) {
  for (const Recipe& recipe : all_recipes()) {
    for (const int tokens : {1, 300}) {
      Case c{.banks = {{.recipe = recipe, .activation = {.limit = 10}}}, .tokens = tokens};
      // MXFP8's scales are powers of two, under which the intermediate -100 becomes -96.
      const double clamped = recipe.precision == Precision::kMXFP8 ? -5.25 : -5.4685;
      const Problem deepseek = unit_layer(c, {}, -16);
      EXPECT_TRUE(is_everywhere(Runner(deepseek, device()).run(), clamped)) << deepseek.description;
      c.banks[0].activation = {.alpha = 1.702F, .beta = 1, .limit = 7};
      EXPECT_TRUE(gives(0.7656, c, {}, device()));
    }
  }
}

}  // namespace
}  // namespace moefuse::test
