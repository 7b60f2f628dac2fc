// The function between an expert's two products, in FP32.
#pragma once

#include <span>

#include "moefuse/activation.hpp"

namespace moefuse::cpu {

// `gate` and `up` are as long as `out`. A NaN in either gives a NaN.
void activate(const Activation& activation, const float* gate, const float* up, std::span<float> out);

}  // namespace moefuse::cpu
