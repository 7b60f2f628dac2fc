// Bits that depend on timing, on a token's place or on its neighbours.
#include "support/device_test.hpp"
#include "support/repeats.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(DeterminismFault);

// A GPU runs the sizes at which such faults have been seen, and the CPU fewer tokens and runs.
class Sizes {
 public:
  explicit Sizes(Device device) : full_(device.is_cuda()) {}
  int operator()(int full, int reduced) const { return full_ ? full : reduced; }

 private:
  bool full_;
};

::testing::AssertionResult repeats_its_bits(const Problem& problem, const Runner& runner, int runs) {
  const Repeats repeats(runner);
  for (int run = 0; run < runs; ++run) repeats.launch();
  if (!repeats.all_equal()) return ::testing::AssertionFailure() << "equal calls differ: " << problem.description;
  const reference::Sample sample = reference::spread_sample(problem.out.shape[0], 64);
  return agrees(problem, copy_to(repeats.first_result(), Device::cpu()), problem.expected(sample), sample);
}

// Row i of the result is row (i * 7 + 3) mod T of `tensor`.
Tensor permuted(const TensorView& tensor) {
  const Tensor result(tensor.dtype, tensor.sizes());
  const std::int64_t rows = tensor.shape[0];
  for (std::int64_t i = 0; i < rows; ++i) copy(tensor.slice(0, (i * 7 + 3) % rows, 1), result.view().slice(0, i, 1));
  return result;
}

TEST_P(DeterminismFault, OrderOfRowsChangesTheSum) {
  const Sizes size(device());
  for (const Recipe& recipe : all_recipes()) {
    const Problem problem = make_problem({.banks = {{.recipe = recipe, .experts = 16, .intermediate = size(512, 128)}},
                                          .tokens = size(2048, 128),
                                          .top_k = 4,
                                          .hidden = size(1024, 256)});
    const Runner runner(problem, device());
    EXPECT_TRUE(repeats_its_bits(problem, runner, size(100, 3)));
    const Tensor expected = permuted(runner.run());
    copy(permuted(problem.x.values), writable(runner.x.values));
    copy(permuted(problem.routes.ids), writable(runner.routes.ids));
    copy(permuted(problem.routes.weights), writable(runner.routes.weights));
    EXPECT_TRUE(same_bits(runner.run(), expected)) << "permuted tokens: " << problem.description;
  }
}

TEST_P(DeterminismFault, LoadsInFlightRaceWithTheNextExpert) {
  const Sizes size(device());
  for (const Recipe& recipe : default_recipes()) {
    Case c{.banks = {{.recipe = recipe, .experts = 256}}};
    std::vector<int> counts(256);
    for (int expert = 0; expert < 256; ++expert) counts[expert] = expert % 3 + 1;
    c.give_counts(counts);
    const Problem problem = make_problem(c);
    EXPECT_TRUE(repeats_its_bits(problem, Runner(problem, device()), size(2000, 5)));
  }
}

TEST_P(DeterminismFault, ResultDependsOnTheBatch) {
  const Sizes size(device());
  const int most = size(4096, 300);
  for (const Recipe& recipe : all_recipes()) {
    const BankCase bank{.recipe = recipe, .intermediate = size(512, 128)};
    const BankCase shared{.recipe = recipe, .experts = 1, .shared = true};
    const Problem problem =
        make_problem({.banks = {bank, shared}, .tokens = most, .hidden = size(2048, 256), .batch_invariant = true});
    Runner runner(problem, device());
    const Tensor whole = runner.run();
    for (const int tokens : {1, 4, 16, 64, 257}) {
      runner.select_tokens(most - tokens, tokens);
      runner.options.launch.max_sms = tokens == 16 ? 1 : 0;
      EXPECT_TRUE(same_bits(runner.run(), whole.view().slice(0, most - tokens, tokens)))
          << "the last " << tokens << " of " << problem.description;
    }
  }
}

// Each call reads what the last one wrote and reuses its workspace, with nothing between them on the stream.
TEST_P(DeterminismFault, NextCallStartsTooEarly) {
  const Sizes size(device());
  for (const Recipe& recipe : all_recipes()) {
    for (const int tokens : {1, 70}) {
      const BankCase bank{
          .recipe = recipe, .activation = {.limit = 1}, .bias = DType::kF32};  // keeps the values bounded
      const Problem problem =
          make_problem({.banks = {bank}, .tokens = tokens, .hidden = 512, .in_place = InPlace::kOverX});
      const Runner patient(problem, device());
      const Runner hasty(problem, device());
      for (int call = 0; call < size(50, 3); ++call) {
        patient.launch();
        synchronize(device());
      }
      for (int call = 0; call < size(50, 3); ++call) hasty.launch();
      EXPECT_TRUE(same_bits(hasty.result(), patient.result())) << problem.description;
    }
  }
}

}  // namespace
}  // namespace moefuse::test
