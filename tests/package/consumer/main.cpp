// A user's program: it sees only the installed headers and library.
#include <algorithm>
#include <iostream>
#include <moefuse/checkpoint.hpp>
#include <moefuse/experts.hpp>

namespace {

constexpr int kWidth = 32;

template <class T>
moefuse::Tensor filled(moefuse::DType dtype, std::initializer_list<std::int64_t> shape, T value) {
  moefuse::Tensor tensor(dtype, shape);
  std::ranges::fill(tensor.values<T>(), value);
  return tensor;
}

}  // namespace

int main() {
  using moefuse::DType;
  const auto ones = moefuse::quantize(filled(DType::kF32, {1, kWidth, kWidth}, 1.0F), moefuse::Format::kMXFP4);
  const moefuse::Experts experts({.up = ones, .down = ones}, {.activation = {moefuse::Activation::Kind::kReLU2}});

  const moefuse::Tensor x = moefuse::convert(filled(DType::kF32, {1, kWidth}, 1.0F), DType::kBF16);
  const moefuse::Tensor y(DType::kF32, {1, kWidth});
  experts.forward({.values = x}, {.ids = filled(DType::kI32, {1, 1}, 0), .weights = filled(DType::kF32, {1, 1}, 0.5F)},
                  y);

  constexpr float kExpected = 0.5F * kWidth * (kWidth * kWidth);
  std::cout << "y[0] = " << y.values<float>()[0] << ", expected " << kExpected << '\n';
  return std::ranges::count(y.values<float>(), kExpected) == kWidth ? 0 : 1;
}
