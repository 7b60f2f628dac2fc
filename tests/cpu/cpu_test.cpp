// What only the CPU back end has: instruction sets, threads, and a fused and a blocked path.
#include <gtest/gtest.h>
#include <omp.h>

#include <cstdint>
#include <vector>

// clang-format off
#include "cpu/simd/targets.hpp"
#include <hwy/targets.h>
// clang-format on

#include "cpu/plan.hpp"
#include "support/runner.hpp"

namespace moefuse::test {
namespace {

class UseTarget {
 public:
  explicit UseTarget(std::int64_t target) { hwy::SetSupportedTargetsForTest(target); }
  UseTarget(const UseTarget&) = delete;
  UseTarget& operator=(const UseTarget&) = delete;
  ~UseTarget() { hwy::SetSupportedTargetsForTest(0); }
};

class UseThreads {
 public:
  explicit UseThreads(int count) { omp_set_num_threads(count); }
  UseThreads(const UseThreads&) = delete;
  UseThreads& operator=(const UseThreads&) = delete;
  ~UseThreads() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

// Ragged panels and blocks, and experts that take the fused path, every width of tile, and more than one tile.
Case every_path(const Recipe& recipe) {
  const std::vector<int> counts{1, 2, 3, 4, 5, 6, 7, 8, cpu::kMaxTileRoutes + 2};
  const BankCase bank{.recipe = recipe,
                      .experts = static_cast<int>(counts.size()),
                      .intermediate = 128 + recipe.alignment(),
                      .bias = DType::kF32};
  Case c{.banks = {bank}, .top_k = 1, .hidden = 256 + recipe.alignment(), .f32_out = true};
  c.give_counts(counts);
  return c;
}

class CpuTarget : public ::testing::TestWithParam<std::int64_t> {};

INSTANTIATE_TEST_SUITE_P(, CpuTarget, ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

TEST_P(CpuTarget, MeetsTheContractOnWeightsPackedByTheBestTarget) {
  for (const Recipe& recipe : default_recipes()) {
    const Problem problem = make_problem(every_path(recipe));
    const Runner runner(problem, Device::cpu());
    const UseTarget target(GetParam());
    EXPECT_TRUE(agrees(problem, runner.run(), problem.expected()));
  }
}

TEST_P(CpuTarget, PacksTheSameBytesAsTheBestTarget) {
  for (const Recipe& recipe : default_recipes()) {
    const Problem problem = make_problem(every_path(recipe));
    const Experts best(problem.banks[0].weights, problem.banks[0].options);
    const UseTarget target(GetParam());
    const Experts own(problem.banks[0].weights, problem.banks[0].options);
    EXPECT_TRUE(same_bits(own.packed(), best.packed())) << recipe.name();
  }
}

// Even without batch_invariant.
TEST_P(CpuTarget, GivesATokenTheSameBitsAloneAsInABatch) {
  const UseTarget target(GetParam());
  for (const Recipe& recipe : all_recipes()) {
    const Problem problem = make_problem(every_path(recipe));
    const Runner runner(problem, Device::cpu());
    const Tensor together = runner.run();
    poison(runner.out);
    for (std::int64_t token = 0; token < runner.out.shape[0]; ++token) {
      const auto row = [&](const auto& view) { return view.slice(0, token, 1); };
      forward(runner.banks, {row(runner.x.values)}, {row(runner.routes.ids), row(runner.routes.weights)},
              row(runner.out));
    }
    EXPECT_TRUE(same_bits(runner.result(), together)) << recipe.name();
  }
}

TEST(CpuThreads, ChangeNoBit) {
  for (const Recipe& recipe : default_recipes()) {
    Case c = every_path(recipe);
    c.banks[0].intermediate = 1024;  // enough for packing to use threads too
    c.banks.push_back({.recipe = recipe, .experts = 1, .shared = true});
    const Problem problem = make_problem(c);
    const auto run_on = [&](int count, int max_sms) {
      const UseThreads threads(count);
      return Runner(problem, Device::cpu(), {.max_sms = max_sms}).run();
    };
    const Tensor alone = run_on(1, 0);
    EXPECT_TRUE(same_bits(run_on(7, 0), alone)) << recipe.name();
    EXPECT_TRUE(same_bits(run_on(7, 3), alone)) << recipe.name();
  }
}

}  // namespace
}  // namespace moefuse::test
