// The numerical contract, and how results are measured against it.
#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "reference/reference.hpp"

namespace moefuse::reference {
namespace {

// Sums of squares over one row or many.
struct Distance {
  double error = 0;
  double size = 0;
  double slack = 0;

  [[nodiscard]] double relative() const {
    if (std::isnan(error)) return std::numeric_limits<double>::infinity();
    return error == 0 ? 0 : std::sqrt(error / size);
  }
  [[nodiscard]] double beyond_slack() const { return error <= slack ? 0 : relative() * (1 - std::sqrt(slack / error)); }
};

Distance row_distance(const Matrix& actual, const Expected& expected, std::int64_t row) {
  Distance distance;
  for (std::int64_t col = 0; col < actual.cols(); ++col) {
    const double wanted = expected.values[row][col];
    const double error = actual[row][col] - wanted;
    distance.error += error * error;
    distance.size += wanted * wanted;
  }
  if (!expected.slack.empty()) distance.slack = expected.slack[row] * expected.slack[row];
  return distance;
}

}  // namespace

Bounds bounds(Precision precision) {
  if (precision == Precision::kBF16 || precision == Precision::kF16) return {.whole = 0.0035, .row = 0.007};
  return {.whole = 0.007, .row = 0.012};
}

Comparison compare(const Matrix& actual, const Expected& expected, Bounds bounds) {
  if (actual.rows() != expected.values.rows() || actual.cols() != expected.values.cols()) {
    throw std::invalid_argument("compare: the result's shape is not the oracle's");
  }
  Comparison comparison;
  Distance whole;
  std::int64_t live_rows = 0;
  for (std::int64_t row = 0; row < actual.rows(); ++row) {
    const Distance distance = row_distance(actual, expected, row);
    comparison.worst_row = std::max(comparison.worst_row, distance.relative());
    if (!(distance.beyond_slack() <= bounds.row)) comparison.failed_rows.push_back(row);
    live_rows += distance.size > 0 ? 1 : 0;
    whole.error += distance.error;
    whole.size += distance.size;
    whole.slack += distance.slack;
  }
  comparison.whole = whole.relative();
  comparison.beyond_slack = whole.beyond_slack();
  comparison.passed =
      comparison.failed_rows.empty() && (live_rows < kWholeBoundRows || comparison.beyond_slack <= bounds.whole);
  return comparison;
}

}  // namespace moefuse::reference
