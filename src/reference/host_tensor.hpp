// Reads the elements of any tensor as doubles.
#pragma once

#include <cstdint>
#include <span>

#include "moefuse/tensor.hpp"

namespace moefuse::reference {

// A CPU tensor is read in place, and any other is fetched first. Axes that the tensor lacks take index 0.
class HostTensor {
 public:
  // A U8 tensor is read as `byte_type`.
  explicit HostTensor(const TensorView& tensor, DType byte_type = DType::kU8);

  [[nodiscard]] bool present() const { return view_.present(); }
  [[nodiscard]] const TensorView& view() const { return view_; }

  [[nodiscard]] double operator()(std::int64_t i, std::int64_t j = 0, std::int64_t k = 0) const;
  // Element i, or `absent` if the tensor was left out.
  [[nodiscard]] double value_or(std::int64_t i, double absent) const { return present() ? (*this)(i) : absent; }
  // out[n] = element (i, j, n).
  void read_row(std::int64_t i, std::int64_t j, std::span<double> out) const;

 private:
  Tensor fetched_;
  TensorView view_;
};

// Index `index` of the first axis, which stays. An absent tensor stays absent.
TensorView pick(const TensorView& tensor, std::int64_t index);

}  // namespace moefuse::reference
