// Typed, strided views of memory, and a tensor that owns its memory.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>

#include "moefuse/device.hpp"

namespace moefuse {

enum class DType : std::uint8_t { kF32, kF16, kBF16, kE4M3, kE8M0, kU8, kI32, kI64 };

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kI64: return 8;
    case DType::kF32:
    case DType::kI32: return 4;
    case DType::kF16:
    case DType::kBF16: return 2;
    default: return 1;
  }
}

std::string_view to_string(DType dtype);

inline constexpr int kMaxRank = 4;
using Extents = std::array<std::int64_t, kMaxRank>;

// A view owns nothing. A default-constructed one stands for an optional tensor left out.
template <class Void>
struct BasicView {
  Void* data = nullptr;
  DType dtype = DType::kU8;
  Device device;
  int rank = 0;
  Extents shape{};
  Extents strides{};  // in elements

  // A row-major tensor with no gaps.
  static BasicView dense(Void* data, DType dtype, std::span<const std::int64_t> shape, Device device = {});
  static BasicView dense(Void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device = {}) {
    return dense(data, dtype, std::span(shape.begin(), shape.size()), device);
  }

  // An empty tensor such as [0, H] is present, even with a null pointer.
  [[nodiscard]] bool present() const { return data != nullptr || rank > 0; }
  [[nodiscard]] std::span<const std::int64_t> sizes() const { return {shape.data(), static_cast<std::size_t>(rank)}; }
  [[nodiscard]] std::int64_t elements() const;
  [[nodiscard]] bool is_dense() const;

  // `count` indices of one axis, from `first`, `step` apart.
  [[nodiscard]] BasicView slice(int axis, std::int64_t first, std::int64_t count, std::int64_t step = 1) const;
  [[nodiscard]] BasicView transposed(int axis_a, int axis_b) const;
  // The same elements under a new first axis of size 1.
  [[nodiscard]] BasicView batched() const;

  template <std::same_as<const void> Const>
  operator BasicView<Const>() const {  // NOLINT(google-explicit-constructor): as T* converts to const T*
    return {data, dtype, device, rank, shape, strides};
  }
};

using TensorView = BasicView<const void>;
using MutableView = BasicView<void>;

// Dense, uninitialized memory, aligned to 256 bytes. Copies share it.
class Tensor {
 public:
  Tensor() = default;
  Tensor(DType dtype, std::span<const std::int64_t> shape, Device device = {});
  Tensor(DType dtype, std::initializer_list<std::int64_t> shape, Device device = {})
      : Tensor(dtype, std::span(shape.begin(), shape.size()), device) {}
  // Adopts another allocator's memory, which must be dense and which `owner` keeps alive. Its alignment is its own.
  Tensor(const MutableView& view, std::shared_ptr<void> owner);

  [[nodiscard]] const MutableView& view() const { return view_; }
  operator MutableView() const { return view_; }  // NOLINT(google-explicit-constructor): as string to string_view
  operator TensorView() const { return view_; }   // NOLINT(google-explicit-constructor)

  // The elements of a CPU tensor.
  template <class T>
  [[nodiscard]] std::span<T> values() const {
    return {static_cast<T*>(view_.data), static_cast<std::size_t>(view_.elements()) * size_of(view_.dtype) / sizeof(T)};
  }

 private:
  std::shared_ptr<void> memory_;
  MutableView view_;
};

// Copies between views of one type and shape, on any devices and with any strides, and waits for the copy.
void copy(const TensorView& from, const MutableView& to, Stream stream = {});

// A dense copy on `device`. An absent view gives an absent tensor.
Tensor copy_to(const TensorView& from, Device device, Stream stream = {});

// A dense copy in another of F32, F16 and BF16, rounded to nearest even, on the same device.
Tensor convert(const TensorView& from, DType dtype, Stream stream = {});

}  // namespace moefuse
