#include "core/views.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "moefuse/error.hpp"

namespace moefuse::core {

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t size : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", size);
  return fmt::format("[{}]", text);
}

std::string alternatives(std::span<const std::string_view> names) {
  std::string text;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (i > 0) text += i + 1 < names.size() ? ", " : " or ";
    text += names[i];
  }
  return text;
}

formats::Strided strided(const TensorView& view) {
  const auto stride = [&](int axis) { return axis < view.rank ? view.strides[axis] : 0; };
  return {.data = view.data,
          .dtype = view.dtype,
          .outer_stride = stride(0),
          .row_stride = stride(1),
          .col_stride = stride(2)};
}

void require_dtype(const TensorView& view, std::span<const DType> allowed, std::string_view name) {
  if (std::ranges::find(allowed, view.dtype) != allowed.end()) return;
  std::vector<std::string_view> names;
  names.reserve(allowed.size());
  for (const DType dtype : allowed) names.push_back(to_string(dtype));
  throw TypeError(fmt::format("{} has type {}, but must be {}", name, to_string(view.dtype), alternatives(names)));
}

void require_float(const TensorView& view, std::string_view name) {
  require_dtype(view, std::array{DType::kF32, DType::kBF16, DType::kF16}, name);
}

void require_memory(const TensorView& view, std::string_view name) {
  if (view.rank < 0 || view.rank > kMaxRank) {
    throw std::invalid_argument(fmt::format("{} has {} axes; at most {} are supported", name, view.rank, kMaxRank));
  }
  if (std::ranges::any_of(view.sizes(), [](std::int64_t size) { return size < 0; })) {
    throw std::invalid_argument(
        fmt::format("{} has shape {}; no size may be negative", name, shape_text(view.sizes())));
  }
  if (view.data == nullptr && view.elements() > 0) {
    throw std::invalid_argument(fmt::format("{} has shape {} but a null pointer", name, shape_text(view.sizes())));
  }
  if (view.device.is_cuda() && reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    throw std::invalid_argument(fmt::format("{} does not start at a multiple of {} bytes, as {} on a GPU must", name,
                                            size_of(view.dtype), to_string(view.dtype)));
  }
}

void require_dense(const TensorView& view, std::string_view name) {
  require_memory(view, name);
  if (!view.is_dense()) {
    throw std::invalid_argument(fmt::format("{} has shape {} and strides {}; expected a dense tensor", name,
                                            shape_text(view.sizes()),
                                            shape_text(std::span(view.strides).first(view.rank))));
  }
}

}  // namespace moefuse::core
