// The oracle against published values, and its comparison against results that are wrong on purpose.
#include "reference/numbers.hpp"
#include "support/problem.hpp"

namespace moefuse::test {
namespace {

using reference::kBf16;
using reference::kE2M1;
using reference::kE4M3;

TEST(Oracle, DecodesLandmarkCodes) {
  EXPECT_EQ(kE4M3.decode(0x01), 0x1p-9);
  EXPECT_EQ(kE4M3.decode(0x38), 1);
  EXPECT_EQ(kE4M3.decode(0xFE), -448);
  EXPECT_TRUE(std::isnan(kE4M3.decode(0x7F)));
  EXPECT_EQ(reference::kF16.decode(0x7BFF), 65504);
  EXPECT_EQ(kBf16.decode(0xFF80), -reference::kInfinity);
  EXPECT_EQ(reference::decode_e8m0(0), 0x1p-127);
}

TEST(Oracle, RoundsTiesToEvenAndSaturates) {
  const std::vector<std::pair<double, double>> e2m1{{0.25, 0}, {0.75, 1}, {1.25, 1}, {1.75, 2},
                                                    {2.5, 2},  {3.5, 4},  {5, 4},    {-9, -6}};
  for (const auto& [value, rounded] : e2m1) EXPECT_EQ(kE2M1.round(value), rounded);
  EXPECT_EQ(kE4M3.round(reference::kInfinity), 448);
  EXPECT_EQ(kE4M3.round(0x3p-10), 0x1p-8);
  EXPECT_EQ(kBf16.round(0x1.ffp127), reference::kInfinity);
  EXPECT_TRUE(std::isnan(kE2M1.round(reference::kNaN)));
}

TEST(Oracle, UnpacksNf3InAscendingOrder) {
  const Tensor data = tensor_of(DType::kU8, {1, 1, 12}, {0x88, 0xC6, 0xFA});
  const Tensor scales = tensor_of(DType::kE4M3, {1, 1, 1}, {1});
  const reference::Matrix weights = reference::dequantize({.format = Format::kNF3, .data = data, .scales = scales}, 0);
  const std::vector<std::uint32_t> bits{0xBF80, 0xBF1B, 0xBEB6, 0xBE03, 0x3E03, 0x3EB6, 0x3F1B, 0x3F80};
  for (int col = 0; col < 32; ++col) EXPECT_EQ(weights[0][col], kBf16.decode(bits[col % 8]));
}

TEST(Oracle, GivesASampleTheRowsOfTheWhole) {
  const BankCase shared{.experts = 1, .shared = true, .shared_weights = true};
  const Problem problem = make_problem({.banks = {BankCase{}, shared}, .add = DType::kF32});
  const reference::Sample sample = reference::spread_sample(33, 3);
  ASSERT_EQ(sample, (reference::Sample{0, 16, 32}));
  const reference::Matrix whole = problem.expected().values;
  const reference::Matrix part = problem.expected(sample).values;
  for (int row = 0; row < 3; ++row) EXPECT_NEAR(part[row][127], whole[sample[row]][127], 1e-12);
}

TEST(Oracle, FailsOneWrongRowAmongMany) {
  for (const Recipe& recipe : all_recipes()) {
    const Problem problem = make_problem({.banks = {{.recipe = recipe}}});
    const reference::Expected expected = problem.expected();
    reference::Matrix actual = expected.values;
    EXPECT_TRUE(reference::compare(actual, expected, problem.bounds()).passed);
    for (double& value : actual[3]) value *= recipe.quantizes() ? 1.1 : 1.01;
    actual[7][0] = reference::kNaN;
    EXPECT_EQ(reference::compare(actual, expected, problem.bounds()).failed_rows, (reference::Sample{3, 7}))
        << recipe.name();
  }
}

// The slack for near-ties must stay well below what quantizing itself does.
TEST(Oracle, FailsALayerThatSkipsItsQuantizers) {
  for (const Recipe& recipe : all_recipes()) {
    const Problem problem = make_problem({.banks = {{.recipe = recipe}}});
    const reference::Matrix unquantized = problem.expected({}, false).values;
    EXPECT_EQ(reference::compare(unquantized, problem.expected(), problem.bounds()).passed, !recipe.quantizes())
        << recipe.name();
  }
}

}  // namespace
}  // namespace moefuse::test
