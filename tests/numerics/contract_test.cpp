// The bounds of docs/numerics.md, for every format and precision.
#include <algorithm>
#include <cmath>

#include "support/device_test.hpp"
#include "support/runner.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(Contract);

const std::vector<Data> kAllData{Data::kGaussian, Data::kOutliers, Data::kSameSigned};

// A gate of zero weights under a bias of 32, at which SiLU is the identity: the intermediate is 32 times `up`.
void open_the_gate(Problem& problem, const Recipe& recipe) {
  ExpertWeights& weights = problem.banks[0].weights;
  const Shape shape{weights.up.experts(), weights.up.rows(), weights.up.cols()};
  weights.gate = problem.quantized(zeros(DType::kF32, shape), recipe);
  weights.gate_bias = problem.keep(tensor_of(DType::kF32, {shape[0], shape[1]}, {32}));
}

// Each expert has one live channel, which it copies to a column of its own. The only value in a group is its amax, so
// quantizing the intermediate loses nothing unless scales are powers of two.
Problem first_product_alone(const Recipe& recipe, Data data) {
  constexpr int kExperts = 16;
  constexpr int kChannels = 32;
  constexpr int kDepth = 2048;
  Case c{.banks = {{.recipe = recipe, .experts = kExperts, .intermediate = kChannels}},
         .tokens = 32,
         .top_k = kExperts,
         .hidden = kDepth,
         .data = data,
         .f32_out = true};
  for (int i = 0; i < c.tokens * c.top_k; ++i) c.ids.push_back(i % kExperts);
  Problem problem = make_call(c);
  Random random(c.seed);
  const Tensor up = zeros(DType::kF32, {kExperts, kChannels, kDepth});
  const Tensor down = zeros(DType::kF32, {kExperts, kDepth, kChannels});
  for (int expert = 0; expert < kExperts; ++expert) {
    const int channel = expert * 7 % kChannels;
    copy(random_tensor(DType::kF32, {1, 1, kDepth}, random, 0.02, data),
         up.view().slice(0, expert, 1).slice(1, channel, 1));
    set_element(down, {expert, expert, channel}, 1);
  }
  problem.banks[0].weights = {.up = problem.quantized(up, recipe), .down = problem.quantized(down, recipe)};
  open_the_gate(problem, recipe);
  return problem;
}

// `up` is the identity, so the intermediate is the quantized input, which quantizing again leaves as it is.
Problem second_product_alone(const Recipe& recipe, Data data) {
  constexpr int kDepth = 1024;
  const Case c{.banks = {{.recipe = recipe, .experts = 1, .intermediate = kDepth}},
               .tokens = 32,
               .top_k = 1,
               .hidden = kDepth,
               .data = data,
               .f32_out = true};
  Problem problem = make_call(c);
  Random random(c.seed);
  const Tensor identity = zeros(DType::kF32, {1, kDepth, kDepth});
  for (int i = 0; i < kDepth; ++i) set_element(identity, {0, i, i}, 1);
  const Tensor down = random_tensor(DType::kF32, {1, kDepth, kDepth}, random, 0.02, data);
  problem.banks[0].weights = {.up = problem.quantized(identity, recipe), .down = problem.quantized(down, recipe)};
  open_the_gate(problem, recipe);
  return problem;
}

reference::Expected with_nothing_excused(const Problem& problem) { return {.values = problem.expected().values}; }

// A small layer's whole-output error is a sum of few roundings, and so a wide distribution: the bound is on its root
// mean square. Every row of every draw is held to the row bound.
void expect_bounds_over_draws(Case c, reference::Bounds bounds, Device device) {
  constexpr int kDraws = 16;
  double squares = 0;
  for (c.seed = 1; c.seed <= kDraws; ++c.seed) {
    const Problem problem = make_problem(c);
    const Runner runner(problem, device);
    const reference::Comparison comparison =
        reference::compare(reference::read(runner.run()), problem.expected(), bounds);
    EXPECT_TRUE(comparison.failed_rows.empty()) << problem.description << ": worst row " << comparison.worst_row;
    EXPECT_TRUE(runner.left_the_rest_alone());
    squares += comparison.beyond_slack * comparison.beyond_slack;
  }
  c.seed = 1;
  EXPECT_LE(std::sqrt(squares / kDraws), bounds.whole) << describe(c) << " to " << kDraws;
}

TEST_P(Contract, HoldsForTheLayer) {
  for (const Recipe& recipe : all_recipes()) {
    for (const Data data : kAllData) {
      const Case smallest{.banks = {{.recipe = recipe}}, .tokens = 32, .data = data};
      const Case deep{.banks = {{.recipe = recipe, .experts = 2, .intermediate = 384}}, .hidden = 1152, .data = data};
      expect_bounds_over_draws(smallest, reference::bounds(recipe.precision), device());
      EXPECT_TRUE(meets_contract(deep, device()));
    }
  }
}

// Where a token's outlier meets a weight's, one intermediate value can make up a row, and one row the output. Such a
// row's three roundings to BF16 do not average, so it can only be held to their sum.
TEST_P(Contract, HoldsOnAverageWithOutliersInTheWeightsToo) {
  for (const Recipe& recipe : all_recipes()) {
    const Case c{.banks = {{.recipe = recipe}}, .tokens = 32, .data = Data::kOutliers, .outlier_weights = true};
    const reference::Bounds bounds = reference::bounds(recipe.precision);
    expect_bounds_over_draws(c, {.whole = bounds.whole, .row = std::max(bounds.row, 3 * 0x1p-8)}, device());
  }
}

TEST_P(Contract, HoldsForTheGateUpProductAlone) {
  for (const Recipe& recipe : all_recipes()) {
    if (!recipe.quantizes()) continue;
    for (const Data data : kAllData) {
      const Problem problem = first_product_alone(recipe, data);
      const bool lossless = recipe.precision != Precision::kMXFP8;
      EXPECT_TRUE(matches(problem, lossless ? with_nothing_excused(problem) : problem.expected(), device()));
    }
  }
}

TEST_P(Contract, HoldsForTheDownProductAlone) {
  for (const Recipe& recipe : all_recipes()) {
    if (!recipe.quantizes()) continue;
    for (const Data data : kAllData) {
      const Problem problem = second_product_alone(recipe, data);
      EXPECT_TRUE(matches(problem, with_nothing_excused(problem), device()));
    }
  }
}

TEST_P(Contract, HoldsForFp8AgainstUnquantizedActivations) {
  for (const Recipe& recipe : all_recipes()) {
    if (recipe.precision != Precision::kFP8) continue;
    const Problem problem =
        make_problem({.banks = {{.recipe = recipe, .intermediate = 256}}, .tokens = 128, .hidden = 512});
    const reference::Matrix actual = reference::read(Runner(problem, device()).run());
    const double error = reference::compare(actual, problem.expected({}, false), {}).whole;
    EXPECT_LE(error, reference::kFp8LayerBound) << problem.description;
  }
}

}  // namespace
}  // namespace moefuse::test
