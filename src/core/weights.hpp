// From a caller's Quantized to a Matrix that a back end can trust.
#pragma once

#include <string_view>

#include "backend/backend.hpp"
#include "formats/matrix.hpp"
#include "moefuse/quantized.hpp"

namespace moefuse::core {

// Checks types, shapes, devices, origin and swizzle, and reads no element. Errors name the argument `name`.
formats::Matrix describe(const Quantized& weights, std::string_view name);

// Throws std::invalid_argument, with the expert, row and column of the first such weight, if one is NaN, overflows
// BF16 or breaks a rule of its format. Negative and zero scales are legal. Waits for the queue. `first_expert` is
// what the message calls the matrix's first expert.
void refuse_bad_weights(const formats::Matrix& matrix, std::string_view name, backend::Queue queue,
                        int first_expert = 0);

// The same weights with only the scales that they use, and an origin inside the first of those. Swizzled scales
// cannot be cut, and stay whole.
Quantized crop_scales(Quantized weights);

// The part of describe() that slicing relies on: the shapes of the tensors that are present, the block and the origin.
void require_shapes(const Quantized& weights, std::string_view name);

}  // namespace moefuse::core
