// Moves parts of rows between the caller's types and FP32.
#pragma once

#include <cstdint>
#include <span>

#include "backend/calls.hpp"

namespace moefuse::cpu {

// From F32, BF16, F16 or E4M3.
void load_row(const backend::Rows& rows, std::int64_t row, int first_col, std::span<float> values);

// To F32, BF16 or F16.
void store_row(const backend::MutableRows& rows, std::int64_t row, int first_col, std::span<const float> values);

}  // namespace moefuse::cpu
