// The command line itself, and demo, inspect and quantize.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "checkpoint/synthetic.hpp"
#include "cli/command.hpp"
#include "support/device_test.hpp"

namespace moefuse::test {
namespace {

namespace fs = std::filesystem;

TEST(CommandLine, HelpListsCommandsAndOptions) {
  EXPECT_TRUE(succeeded(run_command({"--help"}), {"demo", "inspect", "run", "quantize", "bench"}));
  EXPECT_TRUE(succeeded(run_command({"bench", "--help"}), {"--tokens", "dsv3-ep8"}));
  EXPECT_TRUE(succeeded(run_command({"--version"}), {"moefuse 0."}));
}

TEST(CommandLine, MisuseExitsWithTwoAndNamesTheOption) {
  EXPECT_TRUE(failed(run_command({}), {"Usage"}, 2));
  EXPECT_TRUE(failed(run_command({"benchmark"}), {"benchmark"}, 2));
  EXPECT_TRUE(failed(run_command({"run", "folder", "--layer", "0"}), {"--input"}, 2));
  EXPECT_TRUE(failed(run_command({"bench", "--format", "fp5"}), {"--format", "fp5", "nvfp4"}, 2));
  EXPECT_TRUE(failed(run_command({"bench", "--tokens", "1,0"}), {"--tokens"}, 2));
  EXPECT_TRUE(failed(run_command({"bench", "--shape", "64x64x4x4"}), {"HxIxExLOCALxK", "olmoe"}, 2));
  EXPECT_TRUE(failed(run_command({"bench", "--shape", "64x64x4x4x5"}), {"K is 5", "1 to 4"}, 2));
  EXPECT_TRUE(failed(run_command({"bench", "folder", "--format", "fp8"}), {"--format"}, 2));
}

TEST(CommandLine, AnAbsentDeviceIsAnErrorThatListsThePresentOnes) {
  EXPECT_TRUE(failed(run_command({"demo", "--device", "cuda:99"}), {"cuda:99", "cpu"}));
}

MOEFUSE_DEVICE_SUITE(DemoCommand);

TEST_P(DemoCommand, ChecksEveryFormatAndCleansUp) {
  const Scratch temporary;
  const Outcome outcome =
      run_command({"demo", "--device", to_string(device())}, "export TMPDIR='" + temporary.path().string() + "'");
  EXPECT_TRUE(succeeded(outcome, {"fp8", "mxfp4", "nvfp4", "nf3", "Every output agrees"}));
  EXPECT_TRUE(fs::is_empty(temporary.path()));
}

TEST(DemoFolder, IsNeverOneThatExists) {
  const Scratch folder;
  folder.write("notes", "keep me");
  EXPECT_TRUE(failed(run_command({"demo", "--keep", folder.path()}), {"exists already"}));
  EXPECT_EQ(folder.names(), std::vector<std::string>{"notes"});
}

TEST(InspectCommand, DescribesTheLayers) {
  EXPECT_TRUE(succeeded(run_command({"inspect", demo_folder() / "bf16"}),
                        {"qwen3_moe", "layer 0", "top 4, softmax, normalized", "16 of width 256", "12.0 MiB"}));
}

TEST(InspectCommand, PrintsJson) {
  const Outcome outcome = run_command({"inspect", demo_folder() / "nvfp4", "--json"});
  ASSERT_TRUE(succeeded(outcome));
  const auto model = nlohmann::json::parse(outcome.out);
  EXPECT_EQ(model["hidden"].get<int>(), 512);
  EXPECT_EQ(model["layers"][0]["router"]["top_k"].get<int>(), 4);
  EXPECT_EQ(model["layers"][0]["banks"][0]["format"].get<std::string>(), "nvfp4");
}

TEST(InspectCommand, NamesAFolderThatIsNoCheckpoint) {
  EXPECT_TRUE(failed(run_command({"inspect", demo_folder()}), {demo_folder(), "config.json"}));
}

class QuantizeCommand : public ::testing::Test {
 public:
  [[nodiscard]] Arguments into(const fs::path& output) const {
    return {"quantize", demo_folder() / "bf16", scratch.path() / output, "--format", "mxfp4"};
  }

  Scratch scratch;
};

TEST_F(QuantizeCommand, ShowsProgressAndEachLayersError) {
  const Outcome outcome = run_command(into("out"));
  EXPECT_TRUE(succeeded(outcome, {"layer 0: relative error 0.1", "Wrote"}));
  EXPECT_NE(outcome.err.find("100%"), std::string::npos);
  EXPECT_TRUE(succeeded(run_command({"inspect", scratch.path() / "out"}), {"mxfp4 weights"}));
}

TEST_F(QuantizeCommand, NeverOverwritesItsInput) {
  const fs::path model = scratch.path() / "model";
  fs::copy(demo_folder() / "bf16", model);
  const auto before = snapshot(scratch);
  EXPECT_TRUE(failed(run_command({"quantize", model, model, "--format", "fp8"}), {model}));
  EXPECT_EQ(snapshot(scratch), before);
}

TEST_F(QuantizeCommand, LeavesNothingWhenAWriteFails) {
  EXPECT_TRUE(failed(run_command(into("out"), "ulimit -f 64"), {"File too large"}));
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

// The first line of progress shows that the job has begun, and a full pipe on standard output holds it short of its
// end until the signal has been sent.
TEST_F(QuantizeCommand, LeavesNothingWhenInterrupted) {
  int out[2];
  int err[2];
  ASSERT_EQ(pipe2(out, O_CLOEXEC), 0);
  ASSERT_EQ(pipe2(err, O_CLOEXEC), 0);
  std::string buffer(fcntl(out[1], F_GETPIPE_SZ), ' ');
  ASSERT_EQ(write(out[1], buffer.data(), buffer.size()), std::ssize(buffer));
  const pid_t process = start_command(into("out"), out[1], err[1]);
  close(out[1]);
  close(err[1]);

  EXPECT_EQ(read(err[0], buffer.data(), 1), 1);
  kill(process, SIGINT);
  EXPECT_GT(read(out[0], buffer.data(), buffer.size()), 0);
  EXPECT_EQ(wait_for(process), 128 + SIGINT);
  EXPECT_GT(read(err[0], buffer.data(), buffer.size()), 0);
  EXPECT_NE(buffer.find("interrupted"), std::string::npos);
  EXPECT_TRUE(fs::is_empty(scratch.path()));
  close(out[0]);
  close(err[0]);
}

TEST(BenchJson, IsOneObjectACell) {
  const Outcome outcome =
      run_command({"bench", "--json", "--shape", "128x256x4x4x2", "--format", "bf16,nf3", "--tokens", "1,40"});
  ASSERT_TRUE(succeeded(outcome));
  ASSERT_EQ(std::ranges::count(outcome.out, '\n'), 4);
  const auto cell = nlohmann::json::parse(outcome.out.substr(0, outcome.out.find('\n')));
  EXPECT_EQ(cell["format"].get<std::string>(), "bf16");
  EXPECT_EQ(cell["tokens"].get<int>(), 1);
  EXPECT_EQ(cell["bytes"].get<int>(), 2 * (3 * 128 * 256 * 2) + 2 * (128 * 2));  // two experts, x and y
  EXPECT_EQ(cell["flops"].get<int>(), 2 * (3 * 128 * 256 * 2));
  EXPECT_GT(cell["us"].get<double>(), 0);
  EXPECT_TRUE(cell["passed"].get<bool>());
}

}  // namespace
}  // namespace moefuse::test
