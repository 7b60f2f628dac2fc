// Each option and input form by itself, on every format and precision that it applies to.
#include "support/device_test.hpp"
#include "support/runner.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(Options);

using Applies = std::function<bool(const Recipe&)>;

bool always(const Recipe& /*recipe*/) { return true; }
Applies with_format(Format format) {
  return [format](const Recipe& recipe) { return recipe.format == format; };
}
Applies with_precision(Precision precision) {
  return [precision](const Recipe& recipe) { return recipe.precision == precision; };
}

// Runs `bank` under each recipe in turn, as the first bank of `c`.
void expect_contract(Device device, const BankCase& bank, Case c = {}, const Applies& applies = always) {
  c.banks.insert(c.banks.begin(), bank);
  c.hidden = 288;
  for (const Recipe& recipe : all_recipes()) {
    c.banks[0].recipe = recipe;
    if (applies(recipe)) {
      EXPECT_TRUE(meets_contract(c, device, {.more_budgets = {1}}));
    }
  }
}

TEST_P(Options, EveryActivation) {
  for (const Activation& activation : all_activations()) {
    expect_contract(device(), {.experts = 2, .intermediate = 160, .activation = activation});
  }
}

TEST_P(Options, Biases) {
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) expect_contract(device(), {.bias = dtype});
  expect_contract(device(), {.activation = {.kind = Activation::Kind::kReLU2}, .bias = DType::kF32});
}

// Channels that only pad a tile must stay zero, though beta would make something of a zero.
TEST_P(Options, ParametersByExpert) {
  expect_contract(device(), {.intermediate = 160, .bias = DType::kF32, .own_parameters = true});
  expect_contract(device(), {.activation = {.kind = Activation::Kind::kSiTU}, .own_parameters = true});
}

TEST_P(Options, RoutingWeightsOnTheInput) {
  expect_contract(device(), {.bias = DType::kBF16, .weights_on_input = true}, {.scale = 2});
}

TEST_P(Options, PowerOfTwoActivationScales) {
  expect_contract(device(), {.power_of_two_scales = true}, {}, with_precision(Precision::kFP8));
}

TEST_P(Options, CalibratedActivationScales) {
  expect_contract(device(), {.intermediate = 272, .calibrated = true}, {}, with_precision(Precision::kNVFP4));
}

TEST_P(Options, FusedGateAndUp) {
  for (const GateUpOrder order : {GateUpOrder::kGateFirst, GateUpOrder::kUpFirst, GateUpOrder::kInterleaved}) {
    expect_contract(device(), {.intermediate = 192, .bias = DType::kBF16, .fused = order});
  }
}

TEST_P(Options, TransposedWeights) { expect_contract(device(), {.transposed = true}); }

TEST_P(Options, SwizzledScales) {
  for (const Format format : {Format::kMXFP4, Format::kNVFP4}) {
    expect_contract(device(), {.intermediate = 160, .swizzled = true}, {}, with_format(format));
    expect_contract(device(), {.shard_start = 96, .fused = GateUpOrder::kUpFirst, .swizzled = true}, {},
                    with_format(format));
  }
}

TEST_P(Options, Nf3AsUnpackedCodesWithFloatScales) {
  expect_contract(device(), {.scale_type = DType::kF32, .unpacked_codes = true}, {}, with_format(Format::kNF3));
}

TEST_P(Options, Fp8ScalesOfEveryType) {
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kE8M0}) {
    expect_contract(device(), {.scale_type = dtype}, {}, with_format(Format::kFP8));
  }
}

TEST_P(Options, Fp8BlocksOfOtherShapes) {
  for (const Precision precision : {Precision::kFP8, Precision::kBF16}) {
    for (const BlockShape block : {BlockShape{32, 128}, BlockShape{96, 256}}) {
      const BankCase bank{.recipe = {Format::kFP8, precision, block}, .experts = 2, .intermediate = 392};
      EXPECT_TRUE(meets_contract(Case{.banks = {bank}, .hidden = 520}, device()));
    }
  }
}

TEST_P(Options, NegativeAndZeroScales) {
  for (const Format format : {Format::kFP8, Format::kNVFP4, Format::kNF3}) {
    expect_contract(device(), {.intermediate = 384, .signed_scales = true}, {}, with_format(format));
  }
}

TEST_P(Options, ShardsOfTheIntermediate) {
  for (const int start : {32, 96, 192}) expect_contract(device(), {.intermediate = 192, .shard_start = start});
  expect_contract(device(), {.intermediate = 136, .bias = DType::kF32, .shard_start = 232}, {},
                  with_format(Format::kFP8));
}

TEST_P(Options, InputAlreadyQuantized) {
  for (const Precision precision : {Precision::kFP8, Precision::kMXFP8}) {
    for (const bool strided : {false, true}) {
      expect_contract(device(), {}, {.quantized_input = true, .strided = strided}, with_precision(precision));
    }
  }
}

TEST_P(Options, InputNarrowerThanTheWeights) {
  for (const int cols : {8, 136, 280})
    expect_contract(device(), {}, {.cols = cols, .add = DType::kF32, .strided = true});
}

TEST_P(Options, IdsAndWeightsOfEveryType) {
  expect_contract(device(), {}, {.dead_ids = true, .id_type = DType::kI64, .weight_type = DType::kBF16});
  expect_contract(device(), {}, {.dead_ids = true, .weight_type = DType::kF16});
  expect_contract(device(), {}, {.dead_ids = true, .weight_type = std::nullopt});
}

TEST_P(Options, ARangeOrAMapOfExperts) {
  expect_contract(device(), {.first_expert = 5}, {.top_k = 4, .dead_ids = true});
  expect_contract(device(), {.first_expert = 5, .mapped = true}, {.top_k = 4, .dead_ids = true});
}

TEST_P(Options, ScaleAddAndOutputType) {
  expect_contract(device(), {}, {.scale = -2.5F, .add = DType::kBF16});
  expect_contract(device(), {}, {.add = DType::kF16, .f32_out = true});
}

TEST_P(Options, OutputInPlace) {
  expect_contract(device(), {}, {.tokens = 200, .in_place = InPlace::kOverX});
  expect_contract(device(), {}, {.add = DType::kF32, .in_place = InPlace::kOverAdd});
}

TEST_P(Options, StridedAndOffsetTensors) {
  expect_contract(device(), {.bias = DType::kBF16, .own_parameters = true}, {.add = DType::kBF16, .strided = true});
}

TEST_P(Options, NoWorkspaceGiven) {
  for (const Recipe& recipe : all_recipes()) {
    EXPECT_TRUE(meets_contract(Case{.banks = {{.recipe = recipe}}}, device(), {.lend_workspace = false}));
  }
}

bool in_bf16(const Recipe& recipe) { return recipe.dtype() == DType::kBF16; }

TEST_P(Options, ASharedExpertInAnotherFormat) {
  const BankCase fp8{.recipe = {Format::kFP8, Precision::kFP8}, .experts = 1, .intermediate = 256, .shared = true};
  const BankCase gated{.experts = 1, .intermediate = 136, .shared = true, .shared_weights = true};
  expect_contract(device(), {}, {.banks = {fp8}, .scale = 1.5F}, in_bf16);
  expect_contract(device(), {}, {.banks = {gated}, .tokens = 1, .dead_ids = true}, in_bf16);
  expect_contract(device(), {.experts = 1, .shared = true}, {.banks = {BankCase{}}, .tokens = 170}, in_bf16);
}

TEST_P(Options, ASharedExpertsWeightScalesItsOutput) {
  const BankCase shared{.experts = 1, .weights_on_input = true, .shared = true, .shared_weights = true};
  EXPECT_TRUE(meets_contract(Case{.banks = {{.weights_on_input = true}, shared}}, device()));
}

TEST_P(Options, HybridLayers) {
  const BankCase nf3{.recipe = {.format = Format::kNF3}, .experts = 6, .intermediate = 160, .first_expert = 4};
  expect_contract(device(), {}, {.banks = {nf3}, .top_k = 4}, in_bf16);
}

TEST_P(Options, FourBanksThatClaimTheSameIds) {
  const BankCase w4a4{.recipe = {Format::kNVFP4, Precision::kNVFP4}, .first_expert = 2};
  const BankCase w4a8{
      .recipe = {Format::kMXFP4, Precision::kFP8}, .power_of_two_scales = true, .first_expert = 5, .mapped = true};
  const BankCase shared{.recipe = {Format::kMXFP4, Precision::kMXFP8}, .experts = 1, .shared = true};
  expect_contract(device(), {}, {.banks = {w4a4, w4a8, shared}, .top_k = 3}, in_bf16);
}

}  // namespace
}  // namespace moefuse::test
