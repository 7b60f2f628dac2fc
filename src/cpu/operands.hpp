// Makes the FP32 operands of a matrix product: activations as their precision leaves them, scales multiplied in.
#pragma once

#include <cstdint>
#include <span>

#include "backend/calls.hpp"

namespace moefuse::cpu {

// How one product's activations are quantized.
struct Quantizer {
  Precision precision = Precision::kBF16;
  bool power_of_two_scales = false;
  float calibrated_scale = 0;

  static Quantizer for_input(const ExpertsOptions& options, Precision precision) {
    return {precision, options.power_of_two_scales, options.input_scale};
  }
};

// The caller's tokens. With a `capacity`, the scales of row r are at [r / capacity, r % capacity].
struct Tokens {
  backend::Rows x;
  formats::Strided scales;
  int cols = 0;
  int capacity = 0;
};

// Fills `operands`, with zeros beyond the token's own columns.
void input_operands(const Tokens& tokens, std::int64_t row, const Quantizer& quantizer, std::span<float> operands);

// Rounds an expert's activations to its 16-bit type, then quantizes them.
void intermediate_operands(const Quantizer& quantizer, std::span<float> values);

}  // namespace moefuse::cpu
