// What each precision does to activations before a matrix product.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moefuse/experts.hpp"

namespace moefuse::reference {

struct Quantizer {
  Precision precision = Precision::kBF16;
  bool power_of_two_scales = false;
  float calibrated_scale = 0;

  [[nodiscard]] bool quantizes() const { return precision != Precision::kBF16 && precision != Precision::kF16; }

  // The operands for one row, under the scales that the row `scale_source` would get. Both round to BF16 first.
  [[nodiscard]] std::vector<double> operands(std::span<const double> row, std::span<const double> scale_source) const;
  [[nodiscard]] std::vector<double> operands(std::span<const double> row) const { return operands(row, row); }

  // How far each operand can move when each value moves by up to its `doubt`.
  [[nodiscard]] std::vector<double> play(std::span<const double> row, std::span<const double> doubt) const;
};

}  // namespace moefuse::reference
