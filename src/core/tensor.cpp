#include "moefuse/tensor.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "core/views.hpp"
#include "cuda/gpu.hpp"
#include "moefuse/error.hpp"

namespace moefuse {
namespace {

constexpr std::align_val_t kHostAlignment{256};

void require_axis(int axis, int rank) {
  if (axis < 0 || axis >= rank) {
    throw std::invalid_argument(fmt::format("axis is {}, but the tensor has {} axes", axis, rank));
  }
}

void require_rank(std::size_t rank) {
  if (rank > kMaxRank) throw std::invalid_argument(fmt::format("a tensor has at most {} axes, not {}", kMaxRank, rank));
}

std::shared_ptr<void> allocate_on_host(std::size_t bytes) {
  void* const memory = ::operator new(bytes, kHostAlignment, std::nothrow);
  if (memory == nullptr) throw OutOfMemory(fmt::format("cannot allocate {} bytes on cpu: out of memory", bytes));
  return {memory, [](void* pointer) { ::operator delete(pointer, kHostAlignment); }};
}

}  // namespace

std::string_view to_string(DType dtype) {
  switch (dtype) {
    case DType::kF32: return "F32";
    case DType::kF16: return "F16";
    case DType::kBF16: return "BF16";
    case DType::kE4M3: return "E4M3";
    case DType::kE8M0: return "E8M0";
    case DType::kU8: return "U8";
    case DType::kI32: return "I32";
    case DType::kI64: return "I64";
  }
  return "an unknown type";
}

template <class Void>
BasicView<Void> BasicView<Void>::dense(Void* data, DType dtype, std::span<const std::int64_t> shape, Device device) {
  require_rank(shape.size());
  BasicView view{.data = data, .dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::int64_t bytes = size_of(dtype);
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = bytes / size_of(dtype);
    if (shape[axis] < 0 || __builtin_mul_overflow(bytes, std::max<std::int64_t>(shape[axis], 1), &bytes)) {
      throw std::invalid_argument(fmt::format("shape {} is negative or too large", core::shape_text(shape)));
    }
  }
  return view;
}

template <class Void>
std::int64_t BasicView<Void>::elements() const {
  std::int64_t count = present() ? 1 : 0;
  for (const std::int64_t size : sizes()) count *= size;
  return count;
}

template <class Void>
bool BasicView<Void>::is_dense() const {
  if (elements() == 0) return true;
  std::int64_t expected = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

template <class Void>
BasicView<Void> BasicView<Void>::slice(int axis, std::int64_t first, std::int64_t count, std::int64_t step) const {
  require_axis(axis, rank);
  const std::int64_t size = shape[axis];
  const bool valid = first >= 0 && first <= size && count >= 0 && step > 0;
  if (!valid || (count > 0 && (first == size || count - 1 > (size - 1 - first) / step))) {
    throw std::invalid_argument(fmt::format("cannot take {} indices from {} in steps of {} along axis {} of shape {}",
                                            count, first, step, axis, core::shape_text(sizes())));
  }
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  BasicView part = *this;
  if (data != nullptr && count > 0) part.data = static_cast<Byte*>(data) + (first * strides[axis] * size_of(dtype));
  part.shape[axis] = count;
  if (count > 1) part.strides[axis] *= step;
  return part;
}

template <class Void>
BasicView<Void> BasicView<Void>::transposed(int axis_a, int axis_b) const {
  require_axis(axis_a, rank);
  require_axis(axis_b, rank);
  BasicView result = *this;
  std::swap(result.shape[axis_a], result.shape[axis_b]);
  std::swap(result.strides[axis_a], result.strides[axis_b]);
  return result;
}

template <class Void>
BasicView<Void> BasicView<Void>::batched() const {
  if (!present()) return *this;
  require_rank(static_cast<std::size_t>(rank) + 1);
  BasicView result = *this;
  std::copy_n(shape.begin(), rank, result.shape.begin() + 1);
  std::copy_n(strides.begin(), rank, result.strides.begin() + 1);
  result.shape[0] = 1;
  result.strides[0] = elements();
  ++result.rank;
  return result;
}

template struct BasicView<void>;
template struct BasicView<const void>;

Tensor::Tensor(DType dtype, std::span<const std::int64_t> shape, Device device)
    : view_(MutableView::dense(nullptr, dtype, shape, device)) {
  // Even an empty tensor gets an address: to a back end, a null pointer is a tensor left out.
  const auto bytes = static_cast<std::size_t>(std::max<std::int64_t>(view_.elements(), 1) * size_of(dtype));
  memory_ = device.is_cuda() ? cuda::allocate(device, bytes) : allocate_on_host(bytes);
  view_.data = memory_.get();
}

Tensor::Tensor(const MutableView& view, std::shared_ptr<void> owner) : memory_(std::move(owner)), view_(view) {
  core::require_dense(view, "view");
}

}  // namespace moefuse
