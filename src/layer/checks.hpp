// Checks of one argument at a time. They build no message, and allocate nothing, unless they throw.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "backend/calls.hpp"
#include "moefuse/tensor.hpp"

namespace moefuse::layer {

// Every width is a multiple of this, which makes a row of 16-bit values a multiple of 16 bytes.
inline constexpr int kWidthStep = 8;
// Tokens, routes and rows are counted in 32 bits.
inline constexpr std::int64_t kMaxCount = std::numeric_limits<std::int32_t>::max();

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw std::invalid_argument(fmt::format(message, std::forward<Args>(args)...));
}

struct Axis {
  static constexpr std::int64_t kAny = -1;
  std::string_view name;
  std::int64_t size = kAny;
};

using DTypes = std::initializer_list<DType>;
using Axes = std::initializer_list<Axis>;

inline constexpr DTypes kFloatTypes = {DType::kF32, DType::kBF16, DType::kF16};
inline constexpr DTypes kIndexTypes = {DType::kI32, DType::kI64};

// "[T = 4, k]".
std::string shape_text(Axes axes);

void check_range(std::string_view name, std::int64_t value, std::int64_t least, std::int64_t most);

void check_width(std::string_view name, std::int64_t width);

// T, given that each token has `top_k` routes.
int checked_tokens(std::int64_t tokens, std::int64_t top_k = 1);

void check_dtype(std::string_view name, const TensorView& view, DTypes dtypes);

void check_shape(std::string_view name, const TensorView& view, Axes axes);

// Its type, shape and device, and that it points at whole elements.
void check_tensor(std::string_view name, const TensorView& view, DTypes dtypes, Axes axes, Device device);

void check_dense(std::string_view name, const TensorView& view, DTypes dtypes, Axes axes, Device device);

// The elements of an optional dense vector, or null.
template <class T>
const T* optional_vector(std::string_view name, const TensorView& view, DType dtype, Axis axis, Device device) {
  if (view.present()) check_dense(name, view, {dtype}, {axis}, device);
  return static_cast<const T*>(view.data);
}

// The rows of a checked tensor [T, H] or [E, capacity, H], if they can be moved 16 bytes at a time.
backend::Rows readable_rows(std::string_view name, const TensorView& view);
backend::MutableRows writable_rows(std::string_view name, const MutableView& view);

}  // namespace moefuse::layer
