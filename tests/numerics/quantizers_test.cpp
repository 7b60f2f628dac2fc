// The activation quantizers, bit for bit: one flipped rounding would move a whole row by percents.
#include <algorithm>
#include <cmath>

#include "reference/numbers.hpp"
#include "reference/reference.hpp"
#include "support/arena.hpp"
#include "support/device_test.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(Quantizers);

const std::vector<ExpertsOptions> kQuantizers{{.precision = Precision::kBF16},
                                              {.precision = Precision::kFP8},
                                              {.precision = Precision::kFP8, .power_of_two_scales = true},
                                              {.precision = Precision::kMXFP8},
                                              {.precision = Precision::kNVFP4},
                                              {.precision = Precision::kNVFP4, .input_scale = 0.001F},
                                              {.precision = Precision::kNVFP4, .input_scale = 0.25F}};

::testing::AssertionResult rounds_like_the_oracle(const Tensor& x, const ExpertsOptions& options, Device device) {
  Arena arena(device);
  const reference::Matrix input = reference::read(x);
  const reference::Matrix expected = reference::round_activations(input, options);
  const reference::Matrix actual = reference::read(round_activations(arena.hold(x), options));
  for (std::int64_t i = 0; i < std::ssize(input.values()); ++i) {
    const auto wanted = static_cast<float>(expected.values()[i]);
    const auto got = static_cast<float>(actual.values()[i]);
    if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
    return ::testing::AssertionFailure() << fmt::format(
               "{} power_of_two_scales={} input_scale={}: x[{}, {}] = {} became {}, not {}",
               to_string(*options.precision), options.power_of_two_scales, options.input_scale, i / input.cols(),
               i % input.cols(), input.values()[i], got, wanted);
  }
  return ::testing::AssertionSuccess();
}

void expect_exact(const Tensor& x, Device device) {
  for (const ExpertsOptions& options : kQuantizers) EXPECT_TRUE(rounds_like_the_oracle(x, options, device));
}

TEST_P(Quantizers, OnRandomData) {
  Random random(1);
  for (const Data data : {Data::kGaussian, Data::kOutliers, Data::kSameSigned}) {
    expect_exact(random_tensor(DType::kBF16, {67, 416}, random, 1, data), device());
  }
  expect_exact(random_tensor(DType::kBF16, {3, kMaxWidth}, random), device());
}

TEST_P(Quantizers, OnEveryFiniteValue) {
  for (const std::int64_t step : {1, 3, 11, 40503}) {  // each odd step groups the values differently
    const auto value = [&](std::int64_t i) {
      const double decoded = reference::kBf16.decode(i * step % 65536);
      return std::isfinite(decoded) ? decoded : 0;
    };
    expect_exact(tensor_from(DType::kBF16, {256, 256}, value), device());
  }
}

// With these maxima the scales are 1, so the values fall on the ties of E4M3 and of E2M1.
TEST_P(Quantizers, OnTies) {
  const auto with_maximum = [](double maximum, double step) {
    return tensor_from(DType::kBF16, {8, 128}, [=](std::int64_t i) {
      return i % 16 == 0 ? maximum : std::fmod(static_cast<double>(i) * step, 2 * maximum) - maximum;
    });
  };
  expect_exact(with_maximum(448, 1), device());
  expect_exact(with_maximum(6, 0.25), device());
  expect_exact(with_maximum(2688, 112), device());
}

TEST_P(Quantizers, OnZerosTinyValuesAndNaN) {
  Random random(1);
  const Tensor x = random_tensor(DType::kBF16, {6, 256}, random);
  edit_elements(x, [](const Extents& at, double value) {
    const std::vector<double> by_row{0,
                                     value * 1e-6,
                                     value * 1e-38,
                                     at[1] < 32 ? value * 1e-7 : value,
                                     at[1] == 5 ? reference::kNaN : value,
                                     reference::kNaN};
    return by_row[at[0]];
  });
  expect_exact(x, device());
}

// Rows whose largest magnitude is at most `span` times their smallest. Each run of 128 values has a size of its own,
// which is where a scale per 128 should gain the most.
Tensor rows_that_span(double span) {
  constexpr int kRuns = 16;
  Random random(1);
  return tensor_from(DType::kBF16, {64, kRuns * 128}, [&](std::int64_t i) {
    const std::int64_t row = i / (kRuns * 128);
    const auto run = static_cast<double>(i / 128 % kRuns);
    const double magnitude =
        std::exp2(static_cast<double>(row) / 7) * std::pow(span, (run + random.uniform(0, 1)) / kRuns);
    return random.chance(0.5) ? magnitude : -magnitude;
  });
}

// The FP8 operands when each run of `width` values has a scale of its own, in rows of 128.
reference::Matrix fp8_operands(const Tensor& x, std::int64_t width, bool power_of_two, Device device) {
  const auto in_rows_of = [](const TensorView& dense, std::int64_t cols) {
    return TensorView::dense(dense.data, dense.dtype, {dense.elements() / cols, cols}, dense.device);
  };
  Arena arena(device);
  const ExpertsOptions options{.precision = Precision::kFP8, .power_of_two_scales = power_of_two};
  return reference::read(in_rows_of(round_activations(arena.hold(in_rows_of(x, width)), options), 128));
}

TEST_P(Quantizers, Fp8ScalesPerRowAreAsExactAsPer128) {
  // Of the values' relative errors, so that the smallest count as much as the largest.
  const auto root_mean_square = [](const Tensor& x, std::int64_t width) {
    const reference::Matrix exact = reference::read(x);
    const reference::Matrix rounded = fp8_operands(x, width, false, device());
    double squares = 0;
    for (std::size_t i = 0; i < exact.values().size(); ++i) {
      squares += std::pow(rounded.values()[i] / exact.values()[i] - 1, 2);
    }
    return std::sqrt(squares / static_cast<double>(exact.values().size()));
  };
  const auto loss = [&](const Tensor& x) { return root_mean_square(x, x.view().shape[1]) / root_mean_square(x, 128); };
  EXPECT_LT(loss(rows_that_span(28'000)), 1.1);
  EXPECT_GT(loss(rows_that_span(1'000'000)), 2);
}

TEST_P(Quantizers, PowerOfTwoFp8ScalesPerRowRoundAsThosePer128) {
  const auto same = [](const Tensor& x) {
    return std::ranges::equal(fp8_operands(x, x.view().shape[1], true, device()).values(),
                              fp8_operands(x, 128, true, device()).values());
  };
  EXPECT_TRUE(same(rows_that_span(14'000)));
  EXPECT_FALSE(same(rows_that_span(100'000)));
}

}  // namespace
}  // namespace moefuse::test
