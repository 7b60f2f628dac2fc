// The entry for rows that are already sorted by expert.
#include "support/grouped.hpp"

#include "support/device_test.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(GroupedRows);

void expect_contract(const Grouping& grouping, Device device, const RunOptions& options = {}) {
  for (const Recipe& recipe : all_recipes()) {
    Case c =
        grouping.applied_to({.banks = {{.recipe = recipe, .intermediate = 160, .bias = DType::kF32}}, .hidden = 288});
    EXPECT_TRUE(grouped_meets_contract(make_problem(c), grouping, device, options));
    c.strided = true;
    c.quantized_input = recipe.precision == Precision::kFP8 || recipe.precision == Precision::kMXFP8;
    EXPECT_TRUE(grouped_meets_contract(make_problem(c), grouping, device, options));
  }
}

TEST_P(GroupedRows, InAnyOrderWithGaps) {
  expect_contract({.counts = {17, 0, 171, 1, 8}, .starts = {190, 0, 3, 174, 181}, .rows = 210}, device());
}

TEST_P(GroupedRows, InSlabsOfOneCapacity) {
  expect_contract({.counts = {41, 0, 9, 40}, .capacity = 41}, device(), {.max_sms = 1, .lend_workspace = false});
}

TEST_P(GroupedRows, CountsAreClampedToTheRowsThatExist) {
  expect_contract({.counts = {1000, -5, 3}, .capacity = 12}, device());
  expect_contract({.counts = {4, 0x7FFF'FFFF, 9}, .starts = {0, 10, 50}, .rows = 21}, device());
}

}  // namespace
}  // namespace moefuse::test
