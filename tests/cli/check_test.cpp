// The check behind `run --check` and `bench` must fail wrong rows, and excuse only near-ties in routing.
#include "cli/check.hpp"

#include "cli/report.hpp"
#include "cli/subject.hpp"
#include "moefuse/random.hpp"

namespace moefuse::test {
namespace {

constexpr int kHidden = 128;
constexpr int kTokens = 8;

class OutputCheck : public ::testing::Test {
 public:
  OutputCheck() {
    fill_normal(x, 99);
    subject.moe->forward(x, y);
  }

  [[nodiscard]] cli::Verdict check() const {
    return cli::check_moe(subject.weights, x, {}, y, reference::spread_sample(kTokens, kTokens));
  }

  // Runs the layer with another expert for token 0 than the oracle will choose, whose logit falls short by `gap`.
  void misroute_first_token(float gap) {
    const auto logits = reference::router_logits(x, subject.weights.projection, {0});
    const std::span<float> bias = oracle_bias.values<float>();
    std::ranges::transform(logits[0], bias.begin(), std::negate());
    bias[0] += gap;
    subject.weights.projection.bias = oracle_bias;

    const Tensor other_bias = copy_to(oracle_bias, Device::cpu());
    other_bias.values<float>()[1] += 2 * gap;
    MoEParts parts = subject.moe->parts();
    parts.projection.bias = oracle_bias;
    MoE(parts).forward(x, y);
    parts.projection.bias = other_bias;
    MoE(parts).forward(x.view().slice(0, 0, 1), y.view().slice(0, 0, 1));
  }

  cli::Subject subject = cli::random_subject({cli::parse_shape("128x128x2x2x1")}, {.entry = cli::Entry::kMoE}, true);
  Tensor x{DType::kBF16, {kTokens, kHidden}};
  Tensor y{DType::kF32, {kTokens, kHidden}};
  Tensor oracle_bias{DType::kF32, {2}};
};

TEST_F(OutputCheck, FailsOneRowThatIsTwoPercentOff) {
  EXPECT_TRUE(check().comparison.passed);
  for (float& value : y.values<float>().subspan(3 * kHidden, kHidden)) value *= 1.02F;
  const cli::Verdict verdict = check();
  EXPECT_EQ(verdict.comparison.failed_rows, std::vector<std::int64_t>{3});

  cli::Report report(Device::cpu(), /*json=*/false);
  ::testing::internal::CaptureStdout();
  report.add(subject, {.tokens = kTokens, .us = 1, .verdict = verdict});
  EXPECT_NE(::testing::internal::GetCapturedStdout().find("WRONG"), std::string::npos);
  EXPECT_THROW(report.finish(), std::runtime_error);
}

TEST_F(OutputCheck, ExcusesANearTie) {
  misroute_first_token(2e-5F);
  const cli::Verdict verdict = check();
  EXPECT_TRUE(verdict.comparison.passed);
  EXPECT_EQ(verdict.near_ties, 1);
}

TEST_F(OutputCheck, FailsAClearlyWrongChoice) {
  misroute_first_token(0.01F);
  EXPECT_EQ(check().comparison.failed_rows, std::vector<std::int64_t>{0});
}

}  // namespace
}  // namespace moefuse::test
