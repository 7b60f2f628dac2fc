#include <fstream>

#include "checkpoint/synthetic.hpp"
#include "cli/command.hpp"
#include "moefuse/checkpoint.hpp"
#include "moefuse/random.hpp"
#include "support/device_test.hpp"

namespace moefuse::test {
namespace {

namespace fs = std::filesystem;

constexpr int kHidden = 512;
constexpr const char* kWeight = "model.layers.0.mlp.experts.9.up_proj.weight";

// A copy of one of the demo's checkpoints, with an input, that a test may damage.
class Job {
 public:
  explicit Job(const std::string& format = "bf16") {
    fs::copy(demo_folder() / format, scratch.path() / "model");
    fs::copy(demo_folder() / "x.safetensors", input);
  }

  void set_input(DType dtype, std::initializer_list<std::int64_t> shape) const {
    const Tensor x(dtype, shape);
    fill_normal(x, 1);
    write_safetensors(input, std::vector<NamedTensor>{{"x", x}});
  }

  // An absent view drops the weight.
  void replace_weight(const TensorView& replacement) const {
    const Safetensors original(demo_folder() / "bf16" / "model.safetensors");
    std::vector<NamedTensor> tensors;
    for (const std::string& name : original.names()) {
      const TensorView view = name == kWeight ? replacement : original.tensor(name);
      if (view.present()) tensors.push_back({name, view});
    }
    write_safetensors(shard, tensors);
  }

  [[nodiscard]] Outcome run(const Arguments& more = {}, const std::string& prelude = "") const {
    Arguments arguments = {"run", scratch.path() / "model", "--layer", layer, "--input", input, "--output", output};
    arguments.insert(arguments.end(), more.begin(), more.end());
    return run_command(arguments, prelude);
  }

  // No file may appear, change or go.
  void expect_refusal(const std::vector<std::string>& phrases, const std::string& prelude = "") const {
    const auto before = snapshot(scratch);
    EXPECT_TRUE(failed(run({}, prelude), phrases));
    EXPECT_EQ(snapshot(scratch), before);
  }

  Scratch scratch;
  std::string layer = "0";
  fs::path shard = scratch.path() / "model" / "model.safetensors";
  fs::path input = scratch.path() / "x.safetensors";
  fs::path output = scratch.path() / "y.safetensors";
};

MOEFUSE_DEVICE_SUITE(RunCommand);

TEST_P(RunCommand, WritesWhatTheLibraryComputes) {
  const Job job("nvfp4");
  ASSERT_TRUE(succeeded(job.run({"--check", "--device", to_string(device())}), {"Check passed on 64 rows"}));

  const Tensor x = copy_to(Safetensors(job.input).tensor("x"), device());
  const Tensor y(DType::kBF16, x.view().sizes(), device());
  MoE::from_checkpoint(job.scratch.path() / "model", 0, {.device = device()}).forward(x, y);
  const Tensor expected = copy_to(y, Device::cpu());
  const Tensor written = copy_to(Safetensors(job.output).tensor("y"), Device::cpu());
  EXPECT_TRUE(std::ranges::equal(written.values<std::uint16_t>(), expected.values<std::uint16_t>()));
}

TEST_P(RunCommand, KeepsTheInputsShapeAndF32) {
  const Job job;
  for (const std::int64_t sequences : {2, 0}) {
    job.set_input(DType::kF32, {sequences, 3, kHidden});
    ASSERT_TRUE(succeeded(job.run({"--check", "--device", to_string(device())})));
    const TensorView y = Safetensors(job.output).tensor("y");
    EXPECT_EQ(y.dtype, DType::kF32);
    EXPECT_TRUE(std::ranges::equal(y.sizes(), std::array<std::int64_t, 3>{sequences, 3, kHidden}));
  }
}

// Hash routers, shared experts, mixed formats and every activation, through each command that reads a layer.
TEST(EveryLayout, IsInspectedRunAndBenched) {
  for (const Layout& layout : all_layouts()) {
    SCOPED_TRACE(layout.name);
    const Synthetic model(layout);
    EXPECT_TRUE(succeeded(run_command({"inspect", model.path()}), {"top "}));
    EXPECT_TRUE(succeeded(run_command({"bench", model.path(), "--layer=1", "--tokens=16", "--device=cpu"}), {" ok"}));
    if (layout.routed_only) continue;
    std::vector<NamedTensor> tensors = {{"x", model.x}};
    if (layout.hashed) tensors.push_back({"token_ids", model.token_ids});
    const Scratch scratch;
    write_safetensors(scratch.path() / "x", tensors);
    const Outcome outcome =
        run_command({"run", model.path(), "--layer=1", "--input", scratch.path() / "x", "--check", "--device=cpu"});
    EXPECT_TRUE(succeeded(outcome, {"Check passed on 40 rows"}));
  }
}

TEST(RunRefuses, AMissingTensor) {
  const Job job;
  job.replace_weight({});
  job.expect_refusal({"model.safetensors", kWeight});
}

TEST(RunRefuses, AWeightOfTheWrongShape) {
  const Job job;
  const Tensor narrow(DType::kBF16, {256, kHidden - 8});
  fill_normal(narrow, 1);
  job.replace_weight(narrow);
  job.expect_refusal({job.shard, kWeight, "504"});
}

TEST(RunRefuses, ATruncatedShard) {
  const Job job;
  fs::resize_file(job.shard, fs::file_size(job.shard) / 2);
  job.expect_refusal({job.shard, "model.layers.0.mlp."});
}

TEST(RunRefuses, ALayerThatTheModelLacks) {
  Job job;
  job.layer = "7";
  job.expect_refusal({"layer", "7"});
}

TEST(RunRefuses, ABadInput) {
  Job job;
  job.set_input(DType::kBF16, {3, 64});
  job.expect_refusal({job.input, "'x'", "[3, 64]", "512"});
  job.input = job.shard;
  job.expect_refusal({job.shard, "x"});
  job.input = job.scratch.path() / "absent.safetensors";
  job.expect_refusal({job.input});
}

TEST(RunRefuses, ToOverwriteWhatItReads) {
  Job job;
  fs::create_symlink(job.input, job.output);
  job.expect_refusal({"--output", "the input"});
  job.output = job.input;
  job.expect_refusal({"--output", "the input"});
  job.output = job.shard;
  job.expect_refusal({"--output", "the checkpoint"});
  job.output = job.scratch.path() / "model";
  job.expect_refusal({"--output", "not a regular file"});
}

TEST(RunRefuses, ToLoseAnEarlierOutputToAFailedWrite) {
  const Job job;
  std::ofstream(job.output) << "an earlier result";
  job.expect_refusal({job.output, "File too large"}, "ulimit -f 8");
}

}  // namespace
}  // namespace moefuse::test
