// Makes, edits and compares the tensors that tests use.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "moefuse/tensor.hpp"

namespace moefuse::test {

using Shape = std::vector<std::int64_t>;

// NaN in every float type, and -1 in every integer type.
inline constexpr std::uint8_t kPoison = 0xFF;

// A stream of numbers that is the same on every platform.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t next();
  int between(int least, int most);
  double uniform(double least, double most);
  bool chance(double probability) { return uniform(0, 1) < probability; }
  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[next() % choices.size()];
  }

 private:
  std::uint64_t state_;
};

enum class Data : std::uint8_t {
  kGaussian,
  kOutliers,    // one value in a hundred is 12 times as large
  kSameSigned,  // magnitudes of Gaussians, so that biased rounding adds up
};

// These make dense CPU tensors, whose values are rounded to the type.
Tensor random_tensor(DType dtype, const Shape& shape, Random& random, double size = 1, Data data = Data::kGaussian);
Tensor uniform_tensor(DType dtype, const Shape& shape, Random& random, double least, double most);
Tensor zeros(DType dtype, const Shape& shape);
Tensor tensor_from(DType dtype, const Shape& shape, const std::function<double(std::int64_t index)>& value);
// The values repeat until the tensor is full.
Tensor tensor_of(DType dtype, const Shape& shape, const std::vector<double>& values);

// Of a CPU tensor that the test owns, whatever its view says about constness.
void set_element(const TensorView& tensor, const Extents& index, double value);
void edit_elements(const TensorView& tensor, const std::function<double(const Extents& index, double old)>& edit);
MutableView writable(const TensorView& tensor);

// Repeats a pattern along the first axis of a tensor on any device, by doubling it there.
void tile(const TensorView& pattern, const MutableView& tensor);

// Fills a tensor on any device with kPoison.
void poison(const MutableView& tensor);
Tensor poisoned(DType dtype, const Shape& shape, Device device = {});

// Of tensors on any devices.
::testing::AssertionResult same_bits(const TensorView& actual, const TensorView& expected);

}  // namespace moefuse::test
