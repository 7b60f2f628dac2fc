// Graphs, streams, threads and a GPU that is busy with other work.
#include <atomic>
#include <future>

#include "faults/unit_layer.hpp"
#include "support/device_test.hpp"
#include "support/gpu.hpp"
#include "support/repeats.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(ConcurrencyFault);
MOEFUSE_GPU_SUITE(Stress);

// A runner on a stream of its own.
struct Lane {
  Lane(const Problem& problem, Device device, const RunOptions& options = {})
      : stream(device), runner(problem, device, options) {
    runner.options.launch.stream = stream.get();
  }

  // The call as it is now, to be made again and again: a graph on a GPU.
  [[nodiscard]] std::function<Tensor()> capture() const {
    const auto call = [banks = runner.banks, x = runner.x, routes = runner.routes, out = runner.out,
                       options = runner.options] { forward(banks, x, routes, out, options); };
    const Device device = runner.arena.device();
    const std::function<void()> replay = device.is_cuda() ? gpu::capture(device, stream.get(), call) : call;
    return [replay, device, on = stream.get(), out = runner.out] {
      replay();
      synchronize(device, on);
      return copy_to(out, Device::cpu());
    };
  }

  OwnStream stream;
  Runner runner;
};

TEST_P(ConcurrencyFault, LargerCallFreesACapturedWorkspace) {
  for (const Recipe& recipe : default_recipes()) {
    const Problem small = unit_layer({.banks = {{.recipe = recipe}}, .tokens = 4});
    Lane lane(small, device());
    const std::function<Tensor()> replay = lane.capture();
    {
      const Problem large = unit_layer({.banks = {{.recipe = recipe}}, .tokens = 8192});
      Runner runner(large, device(), {.lend_workspace = false});
      runner.banks = lane.runner.banks;
      EXPECT_TRUE(is_everywhere(runner.run(), kUnitResult)) << large.description;
    }
    std::vector<Tensor> canaries;
    for (int bytes = 256; bytes <= (1 << 20); bytes *= 4) canaries.push_back(poisoned(DType::kU8, {bytes}, device()));
    copy(tensor_of(DType::kI32, {4, 2}, {2, 1}), writable(lane.runner.routes.ids));
    EXPECT_TRUE(is_everywhere(replay(), 2)) << small.description;
    for (const Tensor& canary : canaries)
      EXPECT_TRUE(same_bits(canary, poisoned(DType::kU8, {canary.view().shape[0]})));
  }
}

TEST_P(ConcurrencyFault, HiddenStateOutlivesAWeightUpdate) {
  for (const Recipe& recipe : all_recipes()) {
    Problem problem = unit_layer(unit_case(recipe));
    Lane lane(problem, device());
    Runner& runner = lane.runner;
    const std::function<Tensor()> replay = lane.capture();
    EXPECT_TRUE(is_everywhere(replay(), kUnitResult)) << problem.description;
    for (const double up : {2, 1}) {
      for (const MutableView& buffer : {runner.banks[0].experts.packed(), runner.options.launch.workspace, runner.out})
        poison(buffer);
      runner.banks[0].experts.load(0, unit_weights(unit_case(recipe), problem, up));
      for (const TensorView& input : {problem.x.values, problem.routes.ids, problem.routes.weights}) {
        poison(runner.mirror(input));
        copy(input, runner.mirror(input));
      }
      EXPECT_TRUE(is_everywhere(replay(), up * kUnitResult)) << problem.description;
    }
  }
}

// Two host threads, each on its own stream and workspace, share one bank and one input.
void expect_threads_to_share(const Problem& first, const Problem& second, Device device) {
  const Lane owner(first, device);
  Lane guest(second, device);
  guest.runner.banks = owner.runner.banks;
  guest.runner.x = owner.runner.x;
  const auto rounds = [&](const Problem& problem, const Runner& runner) {
    const Repeats repeats(runner);
    for (int round = 0; round < (device.is_cuda() ? 1000 : 20); ++round) repeats.launch();
    return repeats.all_equal() ? agrees(problem, repeats.first_result(), problem.expected())
                               : ::testing::AssertionFailure() << "equal calls differ: " << problem.description;
  };
  auto other = std::async(std::launch::async, [&] { return rounds(second, guest.runner); });
  EXPECT_TRUE(rounds(first, owner.runner));
  EXPECT_TRUE(other.get());
  EXPECT_TRUE(same_bits(owner.runner.x.values, first.x.values));
}

TEST_P(ConcurrencyFault, TwoThreadsRaceOnOneBank) {
  for (const Recipe& recipe : default_recipes()) {
    const Case c = unit_case(recipe);
    expect_threads_to_share(unit_layer(c), unit_layer(c, {.ids = {3, 3}}), device());
    expect_threads_to_share(dense_layer(c), dense_layer(c, {.ids = {3, 3}}), device());
  }
}

TEST_P(ConcurrencyFault, BudgetIsAssumedToFitTheMachine) {
  for (const Recipe& recipe : default_recipes()) {
    for (const int budget : {1, 78, 112, 100'000}) {
      EXPECT_TRUE(gives(kUnitResult, unit_case(recipe), {}, device(), {.max_sms = budget}));
    }
  }
}

Case busy_case(const Recipe& recipe, int tokens) {
  const BankCase bank{.recipe = recipe, .experts = 8, .intermediate = 256};
  const Recipe other = recipe.format == Format::kF16 ? recipe : Recipe{Format::kFP8, Precision::kFP8};
  return {.banks = {bank, {.recipe = other, .experts = 1, .shared = true}}, .tokens = tokens, .hidden = 512};
}

TEST_P(Stress, BlocksWaitForOthersThatAreNotResident) {
  const int all_but_one = gpu::count_sms(device()) - 1;
  const std::vector<std::pair<int, int>> held_and_budget{{20, 1}, {20, 78}, {20, 112}, {20, 0}, {all_but_one, 0}};
  for (const Recipe& recipe : all_recipes()) {
    for (const int tokens : {1, 400}) {
      const Problem problem = make_problem(busy_case(recipe, tokens));
      const reference::Expected expected = problem.expected();
      Lane lane(problem, device());
      for (const auto& [held, budget] : held_and_budget) {
        lane.runner.options.launch.max_sms = budget;
        EXPECT_TRUE(agrees(problem, lane.runner.run(), expected));  // and its kernels are loaded
        poison(lane.runner.out);
        const auto call = [&] {
          lane.runner.launch();
          synchronize(device(), lane.stream.get());
        };
        ASSERT_TRUE(gpu::finishes_while_sms_are_held(device(), held, call))
            << held << " held, max_sms=" << budget << ": " << problem.description;
        EXPECT_TRUE(agrees(problem, lane.runner.result(), expected)) << held << " held, max_sms=" << budget;
      }
    }
  }
}

// Keeps another stream busy for as long as it lives.
class BackgroundLoad {
 public:
  explicit BackgroundLoad(const Runner& runner)
      : thread_(std::async(std::launch::async, [this, &runner] {
          while (!done_) {
            for (int call = 0; call < 8; ++call) runner.launch();
            synchronize(runner.arena.device(), runner.options.launch.stream);
          }
        })) {}
  BackgroundLoad(const BackgroundLoad&) = delete;
  BackgroundLoad& operator=(const BackgroundLoad&) = delete;
  ~BackgroundLoad() { done_ = true; }  // and the future then waits

 private:
  std::atomic<bool> done_ = false;
  std::future<void> thread_;
};

TEST_P(Stress, GraphReplaysUnderLoadGiveEqualBits) {
  const Problem heavy = make_problem({.banks = {{.experts = 8, .intermediate = 512}}, .tokens = 1024, .hidden = 1024});
  const Lane neighbour(heavy, device(), {.max_sms = 48});
  for (const Recipe& recipe : default_recipes()) {
    for (const int tokens : {1, 90}) {
      const Problem problem = make_problem(busy_case(recipe, tokens));
      const Lane lane(problem, device());
      const Repeats repeats(lane.runner);
      EXPECT_TRUE(agrees(problem, repeats.first_result(), problem.expected()));
      const std::function<void()> replay = gpu::capture(device(), lane.stream.get(), [&] { repeats.launch(); });
      const BackgroundLoad load(neighbour.runner);
      for (int i = 0; i < 5000; ++i) replay();
      EXPECT_TRUE(repeats.all_equal()) << problem.description;
    }
  }
}

}  // namespace
}  // namespace moefuse::test
