// Decodes every weight format, and multiplies by the result.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moefuse/quantized.hpp"
#include "reference/host_tensor.hpp"
#include "reference/reference.hpp"

namespace moefuse::reference {

// One expert's matrix [N, K]. It is decoded a few rows at a time, never whole.
class Weights {
 public:
  Weights(const Quantized& all, std::int64_t expert);

  [[nodiscard]] std::int64_t rows() const { return all_.rows(); }
  [[nodiscard]] std::int64_t cols() const { return all_.cols(); }
  void decode_row(std::int64_t row, std::span<double> out) const;

  // x W^T. Rows of x may be shorter than K, as if padded with zeros.
  [[nodiscard]] Matrix multiply(const Matrix& x) const;
  [[nodiscard]] std::vector<double> column_norms() const;

 private:
  [[nodiscard]] const std::uint8_t* row_bytes(std::int64_t row) const;
  void decode_e2m1(std::int64_t row, std::span<double> out) const;
  void decode_nf3(std::int64_t row, std::span<double> out) const;
  // Multiplies by the scales, each of which covers a block of the given size.
  void apply_scales(std::int64_t row, std::int64_t block_rows, std::int64_t block_cols, std::span<double> out) const;
  [[nodiscard]] double scale(std::int64_t row, std::int64_t col) const;

  Quantized all_;
  HostTensor data_;
  HostTensor scales_;
  double global_scale_;
};

}  // namespace moefuse::reference
