#include "support/report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

namespace moefuse::test {
namespace {

using Indices = std::vector<std::int64_t>;

constexpr int kMostListed = 8;

// "0-7,16,24-31", from indices in rising order.
std::string as_ranges(const Indices& indices) {
  std::string text;
  std::size_t first = 0;
  for (int listed = 0; first < indices.size(); ++listed) {
    if (listed == kMostListed) return text + ",...";
    std::size_t last = first;
    while (last + 1 < indices.size() && indices[last + 1] == indices[last] + 1) ++last;
    text += fmt::format("{}{}", listed == 0 ? "" : ",", indices[first]);
    if (last > first) text += fmt::format("-{}", indices[last]);
    first = last + 1;
  }
  return text;
}

// Columns that are off by more than three times what the bound allows a typical one.
Indices wrong_columns(std::span<const double> actual, std::span<const double> expected, double bound) {
  const double squares = std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0);
  const double limit = 3 * bound * std::sqrt(squares / static_cast<double>(expected.size()));
  Indices columns;
  for (std::int64_t col = 0; col < std::ssize(actual); ++col) {
    if (!(std::abs(actual[col] - expected[col]) <= limit)) columns.push_back(col);
  }
  return columns;
}

// For each id that a failed token went to: which of that id's routes, in token order, belong to failed tokens.
std::string failed_routes(const Routes& routes, const Indices& tokens) {
  const reference::Matrix ids = reference::read(routes.ids);
  std::map<std::int64_t, std::int64_t> counts;
  std::map<std::int64_t, Indices> failed;
  for (std::int64_t token = 0; token < ids.rows(); ++token) {
    for (const double stored : ids[token]) {
      const std::int64_t id = static_cast<std::int64_t>(stored) >> (routes.weights.present() ? 0 : 16);
      if (std::ranges::binary_search(tokens, token)) failed[id].push_back(counts[id]);
      ++counts[id];
    }
  }
  std::string text;
  int listed = 0;
  for (const auto& [id, places] : failed) {
    if (listed++ == kMostListed) return fmt::format("{} and {} more", text, failed.size() - kMostListed);
    text += fmt::format(" {}:{}/{}", id, as_ranges(places), counts[id]);
  }
  return text;
}

}  // namespace

std::string report(const Problem& problem, const reference::Matrix& actual, const reference::Expected& expected,
                   const reference::Comparison& comparison, const reference::Sample& sample) {
  const reference::Bounds bounds = problem.bounds();
  std::string errors = fmt::format("error {:.2g} (bound {}), worst row {:.2g} (bound {})", comparison.whole,
                                   bounds.whole, comparison.worst_row, bounds.row);
  if (comparison.failed_rows.empty()) return errors;
  Indices tokens;
  for (const std::int64_t row : comparison.failed_rows) tokens.push_back(sample.empty() ? row : sample[row]);
  const std::int64_t row = comparison.failed_rows.front();
  const Indices columns = wrong_columns(actual[row], expected.values[row], bounds.row);
  const std::int64_t col = columns.empty() ? 0 : columns.front();
  return fmt::format(
      "{}; {} bad rows: {}; row {} has {} bad columns: {}; column {} is {:.5g}, not {:.5g}; id:routes/count{}", errors,
      tokens.size(), as_ranges(tokens), tokens.front(), columns.size(), as_ranges(columns), col, actual[row][col],
      expected.values[row][col], failed_routes(problem.routes, tokens));
}

}  // namespace moefuse::test
