// Torch tensors as views, through DLPack's C exchange API: no Python call per tensor, and no torch to build against.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "moefuse/tensor.hpp"

namespace moefuse::python {

namespace nb = nanobind;

// Finds torch's table of functions. Everything below needs it, and the GIL.
void connect_to_torch();

// `name` is the argument's, for errors.
MutableView view_of(nb::handle tensor, std::string_view name);
// None is an absent view.
MutableView optional_view_of(nb::handle tensor, std::string_view name);

// The part of `tensor` that `part` views, as a tensor that shares its memory. None stays None.
nb::object alias(nb::handle tensor, const TensorView& part);

nb::object new_tensor(DType dtype, std::span<const std::int64_t> shape, Device device);

// Makes the library's results torch tensors.
class TorchAllocator {
 public:
  // Where the library will write. Torch hands out memory that work on its current stream may still be using.
  enum Writer : std::uint8_t { kCurrentStream, kAnyStream };

  explicit TorchAllocator(Writer writer) : writer_(writer) {}

  // Takes the GIL itself.
  Tensor operator()(DType dtype, std::span<const std::int64_t> shape, Device device);
  // The tensor that was made for `view`, or None for an absent one.
  [[nodiscard]] nb::object tensor_of(const TensorView& view) const;

 private:
  Writer writer_;
  std::vector<nb::object> tensors_;
};

// Bytes from torch's allocator, which reuses them in the current stream's order once the result is dropped.
Tensor scratch(std::size_t bytes, Device device);

Stream current_stream(Device device);

}  // namespace moefuse::python
