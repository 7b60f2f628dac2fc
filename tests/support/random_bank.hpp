// Draws a bank's weights, in any of the forms that checkpoints and hosts hand over.
#pragma once

#include "support/problem.hpp"

namespace moefuse::test {

// `owner` keeps their memory.
ExpertWeights random_weights(const BankCase& bank, const Case& c, Random& random, Problem& owner);

// Some channels of the intermediate dimension, as a tensor-parallel rank holds them.
ExpertWeights shard_of(ExpertWeights weights, std::int64_t first, std::int64_t count);

}  // namespace moefuse::test
