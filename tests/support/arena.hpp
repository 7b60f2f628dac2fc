// Device memory in which a stray access shows.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "moefuse/tensor.hpp"
#include "support/tensors.hpp"

namespace moefuse::test {

// Every tensor is an allocation of its own, which is what compute-sanitizer needs on a GPU. On the CPU it ends where
// its mapping does, before a page that cannot be touched, and pages that stay untouched take no memory.
class Arena {
 public:
  explicit Arena(Device device) : device_(device) {}

  [[nodiscard]] Device device() const { return device_; }
  MutableView allocate(DType dtype, const Shape& shape);
  // A dense copy. An absent tensor stays absent.
  MutableView hold(const TensorView& tensor);
  // Poisoned.
  MutableView workspace(std::size_t bytes);

 private:
  Device device_;
  std::vector<Tensor> gpu_tensors_;
  std::vector<std::shared_ptr<void>> mappings_;
};

}  // namespace moefuse::test
