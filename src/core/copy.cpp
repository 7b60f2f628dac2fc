// Copies and conversions between views.
#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "core/elementwise.hpp"
#include "core/views.hpp"
#include "cuda/gpu.hpp"
#include "formats/portable.hpp"
#include "moefuse/error.hpp"
#include "moefuse/tensor.hpp"

namespace moefuse {
namespace {

constexpr int kLast = kMaxRank - 1;

// The same elements under kMaxRank axes, with neighbouring axes joined wherever both views allow it.
std::pair<TensorView, MutableView> join_axes(const TensorView& from, const MutableView& to) {
  std::pair joined(from, to);
  auto& [source, target] = joined;
  source.rank = target.rank = kMaxRank;
  source.shape.fill(1);
  source.strides.fill(1);
  target.strides.fill(1);
  int at = kLast;
  for (int axis = from.rank - 1; axis >= 0; --axis) {
    if (from.shape[axis] == 1) continue;
    const std::int64_t size = source.shape[at];
    if (from.strides[axis] != source.strides[at] * size || to.strides[axis] != target.strides[at] * size) {
      if (size > 1) --at;
      source.strides[at] = from.strides[axis];
      target.strides[at] = to.strides[axis];
    }
    source.shape[at] *= from.shape[axis];
  }
  target.shape = source.shape;
  return joined;
}

// Many threads, because the source is often a mapped file, whose page faults cost more than the copy.
void copy_rows_on_host(const TensorView& from, const MutableView& to) {
  constexpr std::int64_t kStretch = 128 << 10;
  const int size = size_of(to.dtype);
  const std::int64_t row_bytes = to.shape[kLast] * size;
  const std::int64_t per_row = formats::ceil_div(row_bytes, kStretch);
  const std::int64_t rows = to.shape[0] * to.shape[1] * to.shape[2];
#pragma omp parallel for schedule(static) if (rows * row_bytes > 4 * kStretch)
  for (std::int64_t stretch = 0; stretch < rows * per_row; ++stretch) {
    const std::int64_t row = stretch / per_row;
    const std::int64_t first = stretch % per_row * kStretch;
    const auto offset = [&](const Extents& strides) {
      const std::int64_t outer = row / to.shape[2];
      const std::int64_t elements =
          (outer / to.shape[1] * strides[0]) + (outer % to.shape[1] * strides[1]) + (row % to.shape[2] * strides[2]);
      return (elements * size) + first;
    };
    std::memcpy(static_cast<std::byte*>(to.data) + offset(to.strides),
                static_cast<const std::byte*>(from.data) + offset(from.strides),
                static_cast<std::size_t>(std::min(kStretch, row_bytes - first)));
  }
}

// The types may differ.
void copy_on_one_device(const TensorView& from, const MutableView& to, Stream stream) {
  const auto [source, target] = join_axes(from, to);
  const bool whole_rows = from.dtype == to.dtype && source.strides[kLast] == 1 && target.strides[kLast] == 1;
  if (whole_rows && !to.device.is_cuda()) {
    copy_rows_on_host(source, target);
  } else {
    core::elementwise_on(to.device).copy(source, target, {.device = to.device, .stream = stream});
    synchronize(to.device, stream);
  }
}

// `stream` belongs to the source's GPU, or to the target's if the source is on the host.
void copy_to_dense(const TensorView& from, const MutableView& to, Stream stream) {
  if (!from.device.is_cuda()) {
    cuda::upload(from, to.data, {.device = to.device, .stream = stream});
    return;
  }
  Tensor gathered;
  if (!from.is_dense()) {
    gathered = Tensor(from.dtype, from.sizes(), from.device);
    copy_on_one_device(from, gathered, stream);
  }
  cuda::copy_bytes(from.is_dense() ? from.data : gathered.view().data, to.data,
                   static_cast<std::size_t>(to.elements() * size_of(to.dtype)),
                   {.device = from.device, .stream = stream});
}

void require_alike(const TensorView& from, const MutableView& to) {
  core::require_memory(from, "the source of a copy");
  core::require_memory(to, "the target of a copy");
  if (from.dtype != to.dtype) {
    throw TypeError(fmt::format("cannot copy {} to {}; convert() changes a tensor's type", to_string(from.dtype),
                                to_string(to.dtype)));
  }
  if (from.present() != to.present() || !std::ranges::equal(from.sizes(), to.sizes())) {
    throw std::invalid_argument(
        fmt::format("cannot copy shape {} to shape {}", core::shape_text(from.sizes()), core::shape_text(to.sizes())));
  }
}

}  // namespace

void copy(const TensorView& from, const MutableView& to, Stream stream) {
  require_alike(from, to);
  if (to.elements() == 0) return;
  const bool dense_on_gpu = to.device.is_cuda() && from.is_dense() && to.is_dense();
  if (from.device == to.device && !dense_on_gpu) {
    copy_on_one_device(from, to, stream);
  } else if (to.is_dense()) {
    copy_to_dense(from, to, stream);
  } else {
    const Tensor arrived(to.dtype, to.sizes(), to.device);
    copy_to_dense(from, arrived, stream);
    copy_on_one_device(arrived, to, from.device.is_cuda() ? Stream{} : stream);
  }
}

Tensor copy_to(const TensorView& from, Device device, Stream stream) {
  if (!from.present()) return {};
  core::require_memory(from, "the source of a copy");
  Tensor result(from.dtype, from.sizes(), device);
  copy(from, result, stream);
  return result;
}

Tensor convert(const TensorView& from, DType dtype, Stream stream) {
  if (!from.present()) return {};
  core::require_memory(from, "the tensor to convert");
  core::require_float(from, "the tensor to convert");
  core::require_float({.dtype = dtype}, "dtype");
  Tensor result(dtype, from.sizes(), from.device);
  if (from.elements() > 0) copy_on_one_device(from, result, stream);
  return result;
}

}  // namespace moefuse
