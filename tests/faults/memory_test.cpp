// Offsets past 32 bits, buffers that touch, and memory that grows faster than the job.
#include "faults/unit_layer.hpp"
#include "moefuse/error.hpp"
#include "support/device_test.hpp"
#include "support/gpu.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(MemoryFault);
MOEFUSE_GPU_SUITE(LargeMemoryFault);

constexpr std::int64_t kMiB = 1 << 20;

// Lays tensors out side by side with the three indices of their first axis 2 GiB apart, so that the last is past what
// 32 bits can count, in bytes or in 16-bit elements.
class FarApart {
 public:
  explicit FarApart(Arena& arena) : memory_(arena.allocate(DType::kU8, {2 * kStride + kMiB})) {}

  MutableView hold(const TensorView& dense) {
    MutableView far = writable(dense);
    far.data = memory_.slice(0, used_, 1).data;
    far.strides[0] = kStride / size_of(dense.dtype);
    used_ += dense.strides[0] * size_of(dense.dtype);
    for (int i = 0; i < 3; ++i) copy(dense.slice(0, i, 1), far.slice(0, i, 1));
    return far;
  }

 private:
  static constexpr std::int64_t kStride = 2049 * kMiB;
  MutableView memory_;
  std::int64_t used_ = 0;
};

TEST_P(MemoryFault, StrideTimesIndexOverflows) {
  for (const Recipe& recipe : default_recipes()) {
    const Problem problem = dense_layer({.banks = {{.recipe = recipe, .experts = 3}}, .tokens = 3, .add = DType::kF32});
    Runner runner(problem, device());
    FarApart far(runner.arena);
    runner.x.values = far.hold(runner.x.values);
    runner.options.add = far.hold(runner.options.add);
    runner.out = far.hold(runner.out);
    ExpertWeights weights = runner.mirror(problem.banks[0].weights);
    weights.down.data = far.hold(weights.down.data);
    runner.banks[0].experts.load(0, weights);
    runner.launch();
    EXPECT_TRUE(agrees(problem, runner.result(), problem.expected()));
  }
}

// Only the experts in use are packed, and the last of them lie past 4 GiB.
TEST_P(MemoryFault, ExpertOffsetOverflows) {
  for (const Recipe& recipe : default_recipes()) {
    const Case c{.banks = {{.recipe = recipe, .intermediate = 1024}}, .tokens = 3, .hidden = 4096};
    Problem problem = make_call(c);
    const ExpertWeights unit = unit_weights(c, problem);
    ExpertsConfig config = ExpertsConfig::of(unit);
    const auto bytes = static_cast<std::int64_t>(packed_bytes(config, device()));
    config.experts = static_cast<int>(std::max<std::int64_t>(257, 4096 * kMiB / bytes + 3));
    Arena arena(device());
    Experts experts(config, arena.allocate(DType::kU8, {config.experts, bytes}));
    experts.load(config.experts - 2, unit.slice_experts(3, 1));
    experts.load(config.experts - 1, unit.slice_experts(0, 1));

    const Tensor x =
        tensor_from(recipe.dtype(), {3, c.hidden}, [&](std::int64_t i) { return (i + 1) % c.hidden == 0; });
    const Routes routes{arena.hold(tensor_of(DType::kI32, {3, 2}, {config.experts - 2.0, config.experts - 1.0})),
                        arena.hold(tensor_of(DType::kF32, {3, 2}, {0.5, 0.25}))};
    const MutableView out = arena.hold(problem.out);
    experts.forward({.values = arena.hold(x)}, routes, out);
    EXPECT_TRUE(is_everywhere(out, 2.25)) << recipe.name();
  }
}

// 37,500 tokens by 8 slots by 7168 columns are over 2^31 values, and need more than one chunk of workspace.
TEST_P(LargeMemoryFault, RouteOffsetOverflows) {
  constexpr int kPeriod = 25;
  constexpr int kTokens = 37'500;
  const Slots slots{.ids = {0, 1, 2, 3, 4, 5, 6, 7}, .weights = {0.125}};
  for (const Recipe& recipe : default_recipes()) {
    const Case c{.banks = {{.recipe = recipe, .experts = 8}}, .tokens = kPeriod, .hidden = 7168};
    const auto last_rows = [&](const Problem& problem) {
      Runner runner(problem, device());
      for (TensorView* view : {&runner.x.values, &runner.routes.ids, &runner.routes.weights}) {
        const MutableView repeated = runner.arena.allocate(view->dtype, {kTokens, view->shape[1]});
        tile(*view, repeated);
        *view = repeated;
      }
      runner.out = runner.arena.allocate(recipe.dtype(), {kTokens, c.hidden});
      poison(runner.out);
      runner.options.launch.workspace = runner.arena.workspace(workspace_bytes(runner.banks, kTokens, 8));
      runner.launch();
      return copy_to(runner.out.slice(0, kTokens - kPeriod, kPeriod), Device::cpu());
    };
    EXPECT_TRUE(is_everywhere(last_rows(unit_layer(c, slots)), 2.5)) << recipe.name();
    const Problem dense = dense_layer(c, slots);
    EXPECT_TRUE(agrees(dense, last_rows(dense), dense.expected()));
  }
}

TEST_P(MemoryFault, EveryExpertReservesRoomForEveryToken) {
  constexpr int kTokens = 4097;
  for (const Recipe& recipe : default_recipes()) {
    const Case c{.banks = {{.recipe = recipe, .experts = 256}}, .tokens = kTokens};
    const Problem problem = unit_layer(c, {.ids = {3, 3}});
    const Runner runner(problem, device());
    const std::int64_t bytes_per_route = 4 * (c.hidden + c.banks[0].intermediate);
    EXPECT_LT(runner.options.launch.workspace.shape[0], 4 * kTokens * 2 * bytes_per_route) << problem.description;
    EXPECT_TRUE(is_everywhere(runner.run(), 3)) << problem.description;
    EXPECT_TRUE(
        meets_contract(dense_layer({.banks = {{.recipe = recipe}}, .tokens = kTokens}, {.ids = {3, 3}}), device()));
  }
}

// On the CPU every buffer of every test ends at a page that cannot be read. These sizes leave the most over.
TEST_P(MemoryFault, ReadsOneElementPastABuffer) {
  for (const Recipe& recipe : all_recipes()) {
    const BankCase bank{
        .recipe = recipe, .experts = 3, .intermediate = recipe.alignment(), .bias = DType::kBF16, .mapped = true};
    const Case c{.banks = {bank},
                 .tokens = 1,
                 .top_k = 3,
                 .hidden = 3 * recipe.alignment(),
                 .ids = {0, 1, 2},
                 .add = DType::kBF16};
    EXPECT_TRUE(meets_contract(c, device()));
  }
}

// Hosts carve the output and the workspace from one buffer.
TEST_P(MemoryFault, ResultGoesToTheWorkspace) {
  for (const Recipe& recipe : all_recipes()) {
    const Problem problem = unit_layer(unit_case(recipe));
    Runner runner(problem, device());
    const std::int64_t out_bytes = runner.out.elements() * size_of(runner.out.dtype);
    const std::int64_t bytes = runner.options.launch.workspace.shape[0];
    const MutableView buffer = runner.arena.workspace((out_bytes + bytes + 15) / 16 * 16);
    runner.out.data = buffer.data;
    runner.options.launch.workspace = buffer.slice(0, out_bytes - 1, bytes);
    EXPECT_THROW(runner.launch(), std::invalid_argument);
    runner.options.launch.workspace = buffer.slice(0, out_bytes, bytes);
    EXPECT_TRUE(is_everywhere(runner.run(), kUnitResult)) << problem.description;
  }
}

const Case kGptOss{.banks = {{.recipe = {.format = Format::kMXFP4}, .experts = 128, .intermediate = 2880}},
                   .hidden = 2880};

TEST_P(MemoryFault, PackingKeepsASecondCopy) {
  for (const Recipe& recipe : all_recipes()) {
    const ExpertsConfig config{.format = recipe.format,
                               .experts = 128,
                               .hidden = 2880,
                               .intermediate = 2880,
                               .block = recipe.block,
                               .options = {.precision = recipe.precision}};
    const double stored = 3.0 * 2880 * 2880 * bits_per_weight(recipe.format) / 8;
    EXPECT_LT(packed_bytes(config, device()), 1.15 * stored) << recipe.name();
  }
}

TEST_P(LargeMemoryFault, PackingNeedsLargeTemporaries) {
  const Problem problem = unit_layer(kGptOss, {.ids = {1, 126}});
  Runner runner(problem, device());
  Experts& experts = runner.banks[0].experts;
  const ExpertWeights resident = runner.mirror(problem.banks[0].weights);
  const Tensor ballast(DType::kU8, {gpu::free_bytes(device()) - 256 * kMiB}, device());
  EXPECT_THROW(Experts(experts.config(), device()), OutOfMemory);
  for (const ExpertWeights& weights : {resident, problem.banks[0].weights}) {
    poison(experts.packed());
    experts.load(0, weights);
    EXPECT_TRUE(is_everywhere(runner.run(), kUnitResult));
  }
}

}  // namespace
}  // namespace moefuse::test
