#include "cli/command.hpp"
#include "cli/workload.hpp"
#include "support/device_test.hpp"

namespace moefuse::test {
namespace {

constexpr double kExpertWeights = 3 * 256 * 128;

// How many cells `bench` ran and found right, on an expert-parallel shape.
int right_cells(Device device, Arguments arguments) {
  arguments.insert(arguments.begin(), {"bench", "--shape", "256x128x16x8x4", "--device", to_string(device)});
  const Outcome outcome = run_command(arguments);
  EXPECT_TRUE(succeeded(outcome));
  int cells = 0;
  for (auto at = outcome.out.find(" ok\n"); at != std::string::npos; at = outcome.out.find(" ok\n", at + 1)) ++cells;
  return cells;
}

cli::Work work_of(const std::string& shape, int tokens, const cli::SubjectOptions& subject,
                  const cli::WorkloadOptions& workload = {}) {
  const cli::Variant variant{cli::parse_shape(shape), Format::kNVFP4, Precision::kBF16};
  return cli::measure(cli::random_subject(variant, subject, /*keep_weights=*/false), tokens, workload, 0).work;
}

MOEFUSE_DEVICE_SUITE(BenchCommand);

TEST_P(BenchCommand, RunsEverySupportedPairOfItsLists) {
  const Arguments lists = {"--format=bf16,f16,fp8,mxfp4,nvfp4,nf3", "--precision=bf16,f16,fp8,mxfp8,nvfp4",
                           "--tokens=1,20"};
  EXPECT_EQ(right_cells(device(), lists), 10 * 2);
}

TEST_P(BenchCommand, RunsEveryVariation) {
  for (Arguments variation : std::vector<Arguments>{
           {"--routing", "zipf", "--bias"},
           {"--routing", "hot", "--batch-invariant"},
           {"--hybrid", "nf3", "--sms", "1"},
           {"--entry", "grouped"},
           {"--entry", "grouped", "--capacity", "32"},
           {"--entry", "moe", "--scoring", "sigmoid", "--groups", "4"},
       }) {
    variation.insert(variation.end(), {"--tokens", "2,20"});
    EXPECT_EQ(right_cells(device(), variation), 2) << variation[0] << ' ' << variation[1];
  }
}

TEST_P(BenchCommand, RunsACheckpoint) {
  for (const char* entry : {"moe", "experts"}) {
    const Outcome outcome = run_command(
        {"bench", "--device", to_string(device()), "--entry", entry, "--tokens", "3", demo_folder() / "fp8"});
    EXPECT_TRUE(succeeded(outcome, {"qwen3_moe", "fp8", " ok\n"}));
  }
}

TEST(BenchOptions, ThatCannotBeMetAreRefused) {
  EXPECT_TRUE(failed(run_command({"bench", "--format", "nf3", "--precision", "fp8"}), {"nf3", "fp8"}));
  EXPECT_TRUE(failed(run_command({"bench", "--standard", "--format", "f16"}), {"--standard"}));
  EXPECT_TRUE(failed(run_command({"bench", "--capacity", "8"}), {"--entry grouped"}));
  EXPECT_TRUE(failed(run_command({"bench", "--shape", "64x64x2x2x2", "--entry", "grouped", "--capacity", "1"}),
                     {"--capacity is 1", "8 rows"}));
}

TEST(BenchWork, StandardCellsNumber119) {
  EXPECT_EQ(cli::standard_variants().size() * cli::kStandardTokens.size(), 119U);
}

TEST(BenchWork, CountsLocalExpertsOnly) {
  // Every token takes all four experts, of which two are here.
  const cli::Work work = work_of("256x128x4x2x4", 5, {});
  EXPECT_DOUBLE_EQ(work.bytes, 2 * kExpertWeights * 4.5 / 8 + 5 * 256 * 4);
  EXPECT_DOUBLE_EQ(work.flops, 2 * kExpertWeights * 5 * 2);
  EXPECT_DOUBLE_EQ(work.floor_us, 1.5 + work.bytes / 3.2e6);
}

TEST(BenchWork, OfAWholeLayerHasItsRouterAndSharedExpert) {
  const cli::Work work = work_of("256x128x4x4x4", 5, {.entry = cli::Entry::kMoE});
  EXPECT_DOUBLE_EQ(work.bytes, (4 + 1) * kExpertWeights * 4.5 / 8 + 4 * 256 * 2 + 5 * 256 * 4);
  EXPECT_DOUBLE_EQ(work.flops, 2 * ((4 + 1) * kExpertWeights + 4 * 256) * 5);
}

TEST(BenchWork, AHotExpertTakesEveryToken) {
  EXPECT_DOUBLE_EQ(work_of("256x128x64x1x2", 30, {}, {.routing = cli::Routing::kHot}).flops, 2 * kExpertWeights * 30);
}

}  // namespace
}  // namespace moefuse::test
