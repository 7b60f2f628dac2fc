// A layer and a call to it as CPU tensors, which the oracle reads and a Runner mirrors on a device.
#pragma once

#include <string>
#include <vector>

#include "reference/reference.hpp"
#include "support/cases.hpp"

namespace moefuse::test {

// Tests may replace any view by one that keep() or lay_out() returns.
struct Problem {
  std::string description;
  std::vector<reference::Bank> banks;
  Input x;
  Routes routes;
  float scale = 1;
  TensorView add;
  TensorView out;  // poisoned, unless it is x or add
  std::vector<Tensor> memory;
  bool strided = false;

  TensorView keep(const Tensor& tensor);
  Quantized keep(const QuantizedTensor& weights);
  // If `strided`, a copy whose rows are offset and padded with poison, or one that is stored transposed.
  TensorView lay_out(const Tensor& tensor);
  TensorView lay_out_transposed(const Tensor& tensor);
  TensorView keep_transposed(const TensorView& tensor);

  // Quantizes float weights [E, N, K].
  Quantized quantized(const TensorView& weights, const Recipe& recipe);

  [[nodiscard]] reference::Expected expected(const reference::Sample& sample = {},
                                             bool quantize_activations = true) const;
  // Those of the loosest bank.
  [[nodiscard]] reference::Bounds bounds() const;
};

// Draws the data, sized so that the gate and up products and the output are near 1.
Problem make_problem(const Case& c);

// The same without any weights or placements, for a test that brings its own.
Problem make_call(const Case& c);

}  // namespace moefuse::test
