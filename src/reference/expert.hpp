// One expert, run on its own tokens.
#pragma once

#include <cstdint>
#include <span>

#include "reference/reference.hpp"

namespace moefuse::reference {

double sigmoid(double value);

// `options` has its precision set, and `x` is already quantized to it. Row i of the gate and up products is multiplied
// by input_factors[i].
Expected run_expert(const ExpertWeights& weights, const ExpertsOptions& options, std::int64_t expert, const Matrix& x,
                    std::span<const double> input_factors);

}  // namespace moefuse::reference
