// A sparse layer whose result can be told by eye.
//
// Every token is 1 in its last column and 0 elsewhere. The gate weights are 32 and the up weights 1 in their last
// column, and expert e's down weights are (e mod 4 + 1) / 32 in theirs. So expert e returns e mod 4 + 1 in every
// column.
#pragma once

#include <vector>

#include "support/runner.hpp"

namespace moefuse::test {

// What every token is routed to. The default gives 0.5 * 2 + 0.25 * 3.
struct Slots {
  std::vector<double> ids{1, 2};
  std::vector<double> weights{0.5, 0.25};
};
inline constexpr double kUnitResult = 1.75;

// Three tokens and four experts, 128 by 128.
Case unit_case(const Recipe& recipe);

// The unit weights, which take next to no memory: all the rows of a matrix are one row.
ExpertWeights unit_weights(const Case& c, Problem& owner, double up = 1);

// The case's own ids, if it has any, take the place of `slots`.
Problem unit_layer(const Case& c, const Slots& slots = {}, double up = 1);
// The same shapes and routes with dense random data, which the unit layer's zeros could not hide a fault from.
Problem dense_layer(const Case& c, const Slots& slots = {});

// To one BF16 step.
::testing::AssertionResult is_everywhere(const TensorView& out, double value);

// The unit layer gives `value`, and the dense one meets the numerical contract.
::testing::AssertionResult gives(double value, const Case& c, const Slots& slots, Device device,
                                 const RunOptions& options = {});

}  // namespace moefuse::test
