// What follows from a bank's configuration.
#pragma once

#include <string_view>

#include "moefuse/experts.hpp"

namespace moefuse::layer {

// The columns that share a scale in E4M3 input, and that a back end may give one FP8 weight scale.
inline constexpr int kFp8Group = 128;
// The weight rows that a back end may give one FP8 scale.
inline constexpr int kFp8RowRun = 32;

// The 16-bit type of the tokens that go in and come out.
constexpr DType token_type(Precision precision) { return precision == Precision::kF16 ? DType::kF16 : DType::kBF16; }

// The activations that share a scale when they arrive quantized; 1 where there are no scales.
int activation_group(Precision precision);

bool has_scale_blocks(const ExpertsConfig& config);

// These throw std::invalid_argument with the reason.
void check_finite(std::string_view name, float value);
void check_alpha(std::string_view name, float alpha, Activation::Kind kind);
void check_limit(std::string_view name, float limit);
void check_input_scale(std::string_view name, float scale);
void check_options(const ExpertsOptions& options);
void check_config(const ExpertsConfig& config);

}  // namespace moefuse::layer
