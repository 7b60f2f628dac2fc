#include "layer/checks.hpp"

#include <algorithm>
#include <string>

#include "core/views.hpp"

namespace moefuse::layer {
namespace {

constexpr int kRowAlignment = 16;

bool has_shape(const TensorView& view, Axes axes) {
  const auto fits = [](Axis axis, std::int64_t size) { return axis.size == Axis::kAny || axis.size == size; };
  return view.rank == static_cast<int>(axes.size()) && std::equal(axes.begin(), axes.end(), view.shape.begin(), fits);
}

std::string strides_text(const TensorView& view) { return core::shape_text(std::span(view.strides).first(view.rank)); }

bool starts_at_multiple(const TensorView& view, int bytes) {
  return reinterpret_cast<std::uintptr_t>(view.data) % bytes == 0;
}

// In elements. An axis of size 1 has no meaningful stride, and hosts put anything there.
std::int64_t row_stride(std::string_view name, const TensorView& view) {
  std::int64_t stride = view.shape[view.rank - 1];
  std::int64_t rows = 1;
  for (int axis = view.rank - 2; axis >= 0; --axis) {
    if (view.shape[axis] == 1) continue;
    if (rows == 1) stride = view.strides[axis];
    if (stride < 0 || view.strides[axis] != rows * stride) {
      refuse("{} has strides {}, but its rows must be evenly spaced and in rising order", name, strides_text(view));
    }
    rows *= view.shape[axis];
  }
  return stride;
}

}  // namespace

std::string shape_text(Axes axes) {
  std::string text;
  for (const Axis axis : axes) {
    text += text.empty() ? "" : ", ";
    text += axis.size == Axis::kAny ? std::string(axis.name) : fmt::format("{} = {}", axis.name, axis.size);
  }
  return "[" + text + "]";
}

void check_range(std::string_view name, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value < least || value > most) refuse("{} is {}, but must be from {} to {}", name, value, least, most);
}

void check_width(std::string_view name, std::int64_t width) {
  check_range(name, width, kWidthStep, kMaxWidth);
  if (width % kWidthStep != 0) refuse("{} is {}, but must be a multiple of {}", name, width, kWidthStep);
}

int checked_tokens(std::int64_t tokens, std::int64_t top_k) {
  check_range("top_k", top_k, 1, kMaxTopK);
  check_range("the number of tokens", tokens, 0, kMaxCount);
  if (tokens * top_k > kMaxCount) refuse("T * k is {} * {}, but must be below 2^31", tokens, top_k);
  return static_cast<int>(tokens);
}

void check_dtype(std::string_view name, const TensorView& view, DTypes dtypes) {
  if (!view.present()) refuse("{} is missing", name);
  core::require_dtype(view, dtypes, name);
}

void check_shape(std::string_view name, const TensorView& view, Axes axes) {
  core::require_memory(view, name);
  if (!has_shape(view, axes)) {
    refuse("{} has shape {}, but must be {}", name, core::shape_text(view.sizes()), shape_text(axes));
  }
}

void check_tensor(std::string_view name, const TensorView& view, DTypes dtypes, Axes axes, Device device) {
  check_dtype(name, view, dtypes);
  check_shape(name, view, axes);
  if (view.device != device) refuse("{} is on {}, but must be on {}", name, to_string(view.device), to_string(device));
  if (!starts_at_multiple(view, size_of(view.dtype))) {
    refuse("{} starts at {}, but must start at a multiple of {} bytes", name, view.data, size_of(view.dtype));
  }
}

void check_dense(std::string_view name, const TensorView& view, DTypes dtypes, Axes axes, Device device) {
  check_tensor(name, view, dtypes, axes, device);
  if (view.elements() != 0 && !view.is_dense()) {
    refuse("{} has strides {}, but must be contiguous", name, strides_text(view));
  }
}

backend::Rows readable_rows(std::string_view name, const TensorView& view) {
  if (view.elements() == 0) return {.dtype = view.dtype};
  const int last = view.rank - 1;
  if (view.strides[last] != 1) {
    refuse("{} has a column stride of {}, but its rows must be contiguous", name, view.strides[last]);
  }
  const std::int64_t stride = row_stride(name, view);
  const std::int64_t stride_bytes = stride * size_of(view.dtype);
  if (!starts_at_multiple(view, kRowAlignment) || stride_bytes % kRowAlignment != 0) {
    refuse("{} starts at {} with rows {} bytes apart, but each row must start at a multiple of {} bytes", name,
           view.data, stride_bytes, kRowAlignment);
  }
  return {.data = view.data, .dtype = view.dtype, .stride = stride};
}

backend::MutableRows writable_rows(std::string_view name, const MutableView& view) {
  const std::int64_t stride = readable_rows(name, view).stride;
  const std::int64_t cols = view.shape[view.rank - 1];
  if (stride < cols && view.elements() != 0) {
    refuse("{} has rows of {} elements that are {} apart, but its rows must not overlap", name, cols, stride);
  }
  return {.data = view.data, .dtype = view.dtype, .stride = stride};
}

}  // namespace moefuse::layer
