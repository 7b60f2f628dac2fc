// The activation quantizers, bit for bit: one flipped rounding would move a whole row by percents.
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

}  // namespace
}  // namespace moefuse::test
