// Small tensors to and from vectors, on any device.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "moefuse/random.hpp"
#include "moefuse/tensor.hpp"

namespace moefuse::test::formats_suite {

using Bytes = std::vector<std::uint8_t>;
using Floats = std::vector<float>;
using Shape = std::initializer_list<std::int64_t>;

template <class T>
Tensor tensor_of(const std::vector<T>& values, DType dtype, Shape shape, Device device) {
  const auto view = TensorView::dense(values.data(), dtype, shape);
  if (view.elements() * size_of(dtype) != std::ssize(values) * std::int64_t{sizeof(T)}) {
    throw std::logic_error("the values do not fill the shape");
  }
  return copy_to(view, device);
}

template <class T>
std::vector<T> values_of(const TensorView& view) {
  const Tensor host = copy_to(view, Device::cpu());
  return {host.values<T>().begin(), host.values<T>().end()};
}

// Drawn on the CPU, so that every device gets the same bits.
inline Tensor normal(DType dtype, Shape shape, Device device, std::uint64_t seed, float deviation = 1) {
  const Tensor host(dtype, shape);
  fill_normal(host, seed, deviation);
  return copy_to(host, device);
}

// Passes if `call` throws std::invalid_argument with `text` in its message.
inline ::testing::AssertionResult refused(const std::string& text, const std::function<void()>& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    if (std::string(error.what()).find(text) != std::string::npos) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "the message is: " << error.what();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace moefuse::test::formats_suite
