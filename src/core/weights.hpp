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

// Weights on some device, with the memory of whatever had to be copied there.
struct Staged {
  Quantized weights;
  Tensor data;
  Tensor scales;
  Tensor global_scale;
};

// Copies `weights`, which describe() accepts, unless they are on `device` already. Waits for the copies.
Staged stage(const Quantized& weights, Device device, Stream stream);

}  // namespace moefuse::core
