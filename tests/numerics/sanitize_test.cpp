// A few hundred small calls that reach every kernel variant, to be run under compute-sanitizer or ASan.
// The library allocates each workspace, so that a read of memory that no kernel wrote shows.
#include "support/device_test.hpp"
#include "support/grouped.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(Sanitize);

const RunOptions kOwnWorkspace{.lend_workspace = false};

TEST_P(Sanitize, EveryTileWidth) {
  for (const Recipe& recipe : all_recipes()) {
    if (recipe.block == BlockShape::per_channel()) continue;
    for (const int widest : {8, 16, 32, 64, 96, 128, 168, 321}) {
      std::vector<int> counts;
      for (int count = widest - 1; count > std::max(widest - 40, 0); count -= 8) counts.push_back(count);
      const BankCase bank{.recipe = recipe, .experts = static_cast<int>(counts.size()), .intermediate = 96};
      Case c{.banks = {bank}, .hidden = widest <= 32 ? 544 : 160};  // few tokens may split a deep K
      c.give_counts(counts);
      EXPECT_TRUE(meets_contract(c, device(), {.lend_workspace = false, .more_budgets = {1}}));
    }
  }
}

TEST_P(Sanitize, EveryOptionOnTheSmallestEdges) {
  for (const Recipe& recipe : all_recipes()) {
    const int edge = recipe.alignment();
    const BankCase bank{.recipe = recipe,
                        .intermediate = 128 + edge,
                        .bias = DType::kBF16,
                        .own_parameters = true,
                        .calibrated = recipe.precision == Precision::kNVFP4,
                        .shard_start = 96,
                        .mapped = true};
    const BankCase shared{.recipe = recipe, .experts = 1, .intermediate = edge, .shared = true, .shared_weights = true};
    for (const int tokens : {1, 5, 300}) {
      const Case c{.banks = {bank, shared},
                   .tokens = tokens,
                   .hidden = 64 + edge,
                   .cols = 56,
                   .dead_ids = true,
                   .add = DType::kF32};
      EXPECT_TRUE(meets_contract(c, device(), kOwnWorkspace));
    }
    const BankCase deep{.recipe = recipe, .experts = 2, .activation = {.kind = Activation::Kind::kReLU2}};
    EXPECT_TRUE(meets_contract(Case{.banks = {deep}, .tokens = 1, .hidden = 2048 + edge}, device(), kOwnWorkspace));
  }
}

TEST_P(Sanitize, TheSortOfManyRoutes) {
  const Case c{
      .banks = {{.experts = 70, .intermediate = 8}}, .tokens = 2501, .top_k = 7, .hidden = 8, .dead_ids = true};
  EXPECT_TRUE(meets_contract(c, device(), kOwnWorkspace));
}

TEST_P(Sanitize, QuantizedInputAndGroupedRows) {
  const Grouping grouping{.counts = {5, 0, 19}, .capacity = 19};
  for (const Recipe& recipe : all_recipes()) {
    Case c{.banks = {{.recipe = recipe, .intermediate = 96}}, .hidden = 160};
    EXPECT_TRUE(grouped_meets_contract(make_problem(grouping.applied_to(c)), grouping, device(), kOwnWorkspace));
    if (recipe.precision != Precision::kFP8 && recipe.precision != Precision::kMXFP8) continue;
    c.quantized_input = true;
    EXPECT_TRUE(meets_contract(c, device(), kOwnWorkspace));
    EXPECT_TRUE(grouped_meets_contract(make_problem(grouping.applied_to(c)), grouping, device(), kOwnWorkspace));
  }
}

TEST_P(Sanitize, TheExactPathOfMxfp4) {
  for (const int tokens : {3, 150}) {
    const Problem problem = make_problem({.banks = {{.recipe = {Format::kMXFP4, Precision::kFP8}}}, .tokens = tokens});
    for (const Quantized& matrix : {problem.banks[0].weights.up, problem.banks[0].weights.down}) {
      edit_elements(matrix.scales,
                    [](const Extents& at, double s) { return at[0] > 0 && at[2] == 1 ? s * 0x1p-20 : s; });
    }
    EXPECT_TRUE(meets_contract(problem, device(), kOwnWorkspace));
  }
}

TEST_P(Sanitize, ConversionsOfWeightsAndActivations) {
  Random random(1);
  for (const Recipe& recipe : all_recipes()) {
    Arena arena(device());
    const TensorView floats = arena.hold(random_tensor(DType::kF32, {2, 136, 160}, random));
    const QuantizedTensor weights = quantize(floats, recipe.format, {.block = recipe.block});
    const Tensor restored = dequantize(weights);
    const reference::Matrix last =
        reference::read(MutableView::dense(restored.view().data, DType::kF32, {272, 160}, device()).slice(0, 136, 136));
    EXPECT_LT(reference::compare(last, {.values = reference::dequantize(weights, 1)}, {}).worst_row, 1e-7)
        << recipe.name();

    const ExpertsOptions options{.precision = recipe.precision};
    const TensorView x = arena.hold(random_tensor(recipe.dtype(), {3, 160}, random));
    const reference::Expected rounded{.values = reference::round_activations(reference::read(x), options)};
    EXPECT_LT(reference::compare(reference::read(round_activations(x, options)), rounded, {}).worst_row, 1e-7)
        << recipe.name();
  }
}

}  // namespace
}  // namespace moefuse::test
