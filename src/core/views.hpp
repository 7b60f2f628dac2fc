// Checks on views, and their lowering to what back ends read.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "formats/matrix.hpp"
#include "moefuse/tensor.hpp"

namespace moefuse::core {

// "[2, 3]".
std::string shape_text(std::span<const std::int64_t> shape);
// "a, b or c".
std::string alternatives(std::span<const std::string_view> names);

// Axes go to outer, row and col in order: [E, N, K], [E, N] or [E]. For [T, k] and [T], which back ends read along
// rows, pass view.batched(). An absent view gives null data.
formats::Strided strided(const TensorView& view);

// Throws TypeError, naming the argument, unless the view has one of these types.
void require_dtype(const TensorView& view, std::span<const DType> allowed, std::string_view name);
// F32, BF16 or F16.
void require_float(const TensorView& view, std::string_view name);
// Throws std::invalid_argument unless the view has a valid shape and a pointer that its device can read from.
void require_memory(const TensorView& view, std::string_view name);
// The same, and row-major without gaps.
void require_dense(const TensorView& view, std::string_view name);

}  // namespace moefuse::core
