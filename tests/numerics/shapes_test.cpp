// Sizes at and around the edges of tiles, so that a back end makes every choice that it has.
#include "support/device_test.hpp"
#include "support/runner.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(Shapes);
MOEFUSE_GPU_SUITE(Tiles);

constexpr int kWidestStep = 168;

// A small budget makes a GPU choose its widest tiles, and makes each block run many.
void expect_contract_at_every_budget(const Case& c, Device device) {
  EXPECT_TRUE(meets_contract(c, device, {.more_budgets = {1, 2, 9}}));
}

void expect_contract_with_counts(const Recipe& recipe, const std::vector<int>& counts, Device device) {
  Case c{.banks = {{.recipe = recipe, .experts = static_cast<int>(counts.size())}}};
  c.give_counts(counts);
  expect_contract_at_every_budget(c, device);
}

int aligned(int size, const Recipe& recipe) {
  return (size + recipe.alignment() - 1) / recipe.alignment() * recipe.alignment();
}

TEST_P(Shapes, OneToken) {
  for (const Recipe& recipe : all_recipes()) {
    expect_contract_at_every_budget({.banks = {{.recipe = recipe, .experts = 1}}, .tokens = 1, .top_k = 1}, device());
    const BankCase bank{.recipe = recipe, .experts = 8, .intermediate = 256};
    expect_contract_at_every_budget({.banks = {bank}, .tokens = 1, .top_k = 6, .hidden = 1024}, device());
  }
}

TEST_P(Shapes, EveryCountInOneCall) {
  std::vector<int> counts{0, 1, 2, 255, 256, 257, 321};
  for (int step = 8; step <= kWidestStep; step += 8) counts.insert(counts.end(), {step - 1, step, step + 1});
  for (const Recipe& recipe : all_recipes()) expect_contract_with_counts(recipe, counts, device());
}

TEST_P(Tiles, FewExpertsAroundEveryStep) {
  for (const Recipe& recipe : all_recipes()) {
    if (recipe.block == BlockShape::per_channel()) continue;
    for (int step = 8; step <= kWidestStep; step += 8) {
      expect_contract_with_counts(recipe, {step - 1, step, step + 1}, device());
    }
    expect_contract_with_counts(recipe, {321, 640}, device());
  }
}

// Few tokens on a deep layer, where a GPU splits K.
TEST_P(Tiles, FewTokensOnDeepLayers) {
  for (const Recipe& recipe : all_recipes()) {
    Case c{.banks = {{.recipe = recipe, .intermediate = 672, .bias = DType::kF32}}, .hidden = 544};
    for (const std::vector<int>& counts : {std::vector{7, 9, 16, 17}, std::vector{24, 25, 32, 33}}) {
      c.give_counts(counts);
      expect_contract_at_every_budget(c, device());
    }
  }
}

TEST_P(Shapes, HundredsOfExperts) {
  for (const Recipe& recipe : all_recipes()) {
    const BankCase bank{.recipe = recipe, .experts = 300, .intermediate = 64};
    expect_contract_at_every_budget({.banks = {bank}, .tokens = 150, .top_k = 8, .load = Load::kSkewed}, device());
  }
}

TEST_P(Shapes, TheMostExpertsAndSlots) {
  const BankCase bank{.recipe = {.format = Format::kNVFP4}, .experts = kMaxExperts, .intermediate = 16};
  expect_contract_at_every_budget({.banks = {bank}, .tokens = 100, .top_k = kMaxTopK, .hidden = 32}, device());
}

TEST_P(Shapes, TheWidestLayers) {
  for (const Recipe& recipe : default_recipes()) {
    BankCase bank{.recipe = recipe, .experts = 1, .intermediate = 32};
    EXPECT_TRUE(meets_contract(Case{.banks = {bank}, .tokens = 2, .top_k = 1, .hidden = kMaxWidth}, device()));
    bank.intermediate = kMaxWidth;
    EXPECT_TRUE(meets_contract(Case{.banks = {bank}, .tokens = 2, .top_k = 1, .hidden = 32}, device()));
  }
}

TEST_P(Shapes, DepthsAndWidthsAroundTileEdges) {
  const std::vector<std::pair<int, int>> sizes{{8, 8},     {64, 64},   {56, 72},   {136, 120},  {192, 320},
                                               {248, 264}, {520, 136}, {136, 648}, {2120, 160}, {160, 2120}};
  for (const Recipe& recipe : all_recipes()) {
    for (const auto& [hidden, intermediate] : sizes) {
      const BankCase bank{.recipe = recipe, .experts = 2, .intermediate = aligned(intermediate, recipe)};
      Case c{.banks = {bank}, .hidden = aligned(hidden, recipe)};
      c.give_counts({3, device().is_cuda() ? 150 : 21});
      expect_contract_at_every_budget(c, device());
    }
  }
}

}  // namespace
}  // namespace moefuse::test
