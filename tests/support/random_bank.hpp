// Draws a bank's weights, in any of the forms that checkpoints and hosts hand over.
#pragma once

#include "support/problem.hpp"

namespace moefuse::test {

// `owner` keeps their memory.
ExpertWeights random_weights(const BankCase& bank, const Case& c, Random& random, Problem& owner);

}  // namespace moefuse::test
