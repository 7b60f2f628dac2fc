// Ids and batches that a kernel might assume away.
#include "faults/unit_layer.hpp"
#include "moefuse/moe.hpp"
#include "reference/numbers.hpp"
#include "support/device_test.hpp"
#include "support/grouped.hpp"

namespace moefuse::test {
namespace {

using reference::kInfinity;
using reference::kNaN;

MOEFUSE_DEVICE_SUITE(RoutingFault);

void expect_on_every_recipe(double value, const Slots& slots, Device device) {
  for (const Recipe& recipe : all_recipes()) EXPECT_TRUE(gives(value, unit_case(recipe), slots, device));
}

TEST_P(RoutingFault, EmptySlotIndexesTheMap) {
  for (const Recipe& recipe : all_recipes()) {
    for (const auto& [slots, value] :
         {std::pair(Slots{.ids = {-1, 2}}, 0.75), std::pair(Slots{.ids = {-1, -1}}, 0.0)}) {
      Problem problem = unit_layer(unit_case(recipe), slots);
      problem.banks[0].placement.expert_map = problem.keep(tensor_of(DType::kI32, {4}, {0, 1, 2, 3}));
      EXPECT_TRUE(is_everywhere(Runner(problem, device()).run(), value)) << problem.description;
    }
  }
}

TEST_P(RoutingFault, EmptySlotIsSummed) {
  expect_on_every_recipe(0.75, {.ids = {-1, 2}, .weights = {kNaN, 0.25}}, device());
  expect_on_every_recipe(0, {.ids = {-1, -1}}, device());
}

TEST_P(RoutingFault, SentinelIdIsTakenForAnExpert) {
  expect_on_every_recipe(0.75, {.ids = {4, 2}, .weights = {0, 0.25}}, device());
}

TEST_P(RoutingFault, IdsAreAssumedDistinct) { expect_on_every_recipe(2.25, {.ids = {2, 2}}, device()); }

TEST_P(RoutingFault, ExpertCountIsAssumed) {
  for (const Recipe& recipe : default_recipes()) {
    Case c = unit_case(recipe);
    c.banks[0].experts = 1;
    EXPECT_TRUE(gives(0.75, c, {.ids = {0, 0}}, device()));
    c.banks[0] = {.recipe = recipe, .experts = 512, .intermediate = 32};
    EXPECT_TRUE(gives(2.25, c, {.ids = {511, 256}}, device()));
  }
}

// Tokens 5 to 7 go bad, and the others must keep their bits.
TEST_P(RoutingFault, NaNSpreadsToOtherTokens) {
  for (const Recipe& recipe : all_recipes()) {
    const Problem problem = dense_layer({.banks = {{.recipe = recipe}}, .tokens = 8});
    const Tensor clean = Runner(problem, device()).run();
    for (const double bad : {kNaN, kInfinity}) {
      edit_elements(problem.x.values.slice(0, 5, 3),
                    [&](const Extents& at, double x) { return at[0] > 0 || at[1] == 9 ? bad : x; });
      const Tensor out = Runner(problem, device()).run();
      EXPECT_TRUE(same_bits(out.view().slice(0, 0, 5), clean.view().slice(0, 0, 5))) << problem.description;
      if (std::isnan(bad)) {
        EXPECT_TRUE(std::isnan(reference::read(out)[5][0])) << "a NaN was hidden: " << problem.description;
      }
    }
  }
}

TEST_P(RoutingFault, NaNLogitsChooseAnExpertThatDoesNotExist) {
  constexpr int kExperts = 64;
  constexpr int kTopK = 8;
  for (const Scoring scoring : {Scoring::kSoftmax, Scoring::kSigmoid, Scoring::kSqrtSoftplus}) {
    for (const int groups : {1, 8}) {
      const Router router({.top_k = kTopK, .scoring = scoring, .groups = groups, .top_groups = (groups + 1) / 2});
      Arena arena(device());
      const auto route = [&](const Tensor& logits) {
        const RouterOutput out{arena.allocate(DType::kI32, {3, kTopK}), arena.allocate(DType::kF32, {3, kTopK})};
        router.route(arena.hold(logits), out);
        return out;
      };
      Random random(1);
      const Tensor logits = random_tensor(DType::kF32, {3, kExperts}, random);
      const RouterOutput clean = route(logits);
      poison(logits.view().slice(0, 1, 1));
      const RouterOutput out = route(logits);
      const reference::Matrix ids = reference::read(out.ids);
      for (const double id : ids[1]) EXPECT_TRUE(id >= -1 && id < kExperts) << id;
      EXPECT_TRUE(same_bits(out.ids.slice(0, 0, 2, 2), clean.ids.slice(0, 0, 2, 2)));
      EXPECT_TRUE(same_bits(out.weights.slice(0, 0, 2, 2), clean.weights.slice(0, 0, 2, 2)));
    }
  }
}

TEST_P(RoutingFault, RoutedScaleIsAppliedTwiceOrNever) {
  for (const Recipe& recipe : all_recipes()) {
    Case c = unit_case(recipe);
    c.scale = 2.5F;
    EXPECT_TRUE(gives(4.375, c, {}, device()));

    const Problem problem = unit_layer(unit_case(recipe));
    Runner runner(problem, device());
    const Tensor logits =
        tensor_of(DType::kF32, {4}, {std::log(0.125), std::log(0.5), std::log(0.25), std::log(0.125)});
    const MoE layer({.projection = {runner.arena.hold(zeros(recipe.dtype(), {4, c.hidden})), runner.arena.hold(logits)},
                     .router = Router({.top_k = 2, .normalize = false, .scale = 2.5F}),
                     .banks = runner.banks});
    layer.forward(runner.x.values, runner.out);
    EXPECT_TRUE(is_everywhere(runner.result(), 4.375)) << problem.description;
  }
}

void expect_grouped_rows(const Grouping& grouping, Device device) {
  for (const Recipe& recipe : all_recipes()) {
    Case c = grouping.applied_to(unit_case(recipe));
    EXPECT_TRUE(grouped_meets_contract(dense_layer(c), grouping, device));
    c.quantized_input = recipe.precision == Precision::kFP8 || recipe.precision == Precision::kMXFP8;
    EXPECT_TRUE(grouped_meets_contract(unit_layer(c), grouping, device));
  }
}

TEST_P(RoutingFault, RowsPastAMaskAreRead) { expect_grouped_rows({.counts = {1, 0, 3, 63}, .capacity = 64}, device()); }

TEST_P(RoutingFault, TileSpillsIntoTheNextGroup) {
  for (const int capacity : {8, 16, 32}) {
    expect_grouped_rows({.counts = {capacity, 1, 0, capacity}, .capacity = capacity}, device());
  }
}

TEST_P(RoutingFault, AllCountsZeroHangs) { expect_grouped_rows({.counts = {0, 0, 0, 0}, .capacity = 8}, device()); }

TEST_P(RoutingFault, EmptyBatchIsRejected) {
  for (const Recipe& recipe : all_recipes()) {
    const Problem problem = unit_layer(unit_case(recipe));
    const Runner runner(problem, device());
    const auto empty = [&](DType dtype, std::int64_t cols) {
      return MutableView::dense(nullptr, dtype, {0, cols}, device());
    };
    runner.banks[0].experts.forward({.values = empty(recipe.dtype(), 128)},
                                    {empty(DType::kI32, 2), empty(DType::kF32, 2)}, empty(recipe.dtype(), 128));
    EXPECT_TRUE(is_everywhere(runner.run(), kUnitResult)) << problem.description;
  }
}

}  // namespace
}  // namespace moefuse::test
