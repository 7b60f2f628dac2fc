// Runs a Problem through the entry for rows that are already sorted by expert.
#pragma once

#include <vector>

#include "support/runner.hpp"

namespace moefuse::test {

struct Grouping {
  std::vector<int> counts;
  std::vector<int> starts;  // empty: each expert has `capacity` rows
  int capacity = 0;
  int rows = 0;  // with `starts`

  // `c`, with a token for each row, routed to that row's expert or to none.
  [[nodiscard]] Case applied_to(Case c) const;
};

// The problem comes from a case that the grouping was applied to. Rows that belong to no expert are poisoned, with
// their scales, and must be left unwritten.
::testing::AssertionResult grouped_meets_contract(const Problem& problem, const Grouping& grouping, Device device,
                                                  const RunOptions& options = {});

}  // namespace moefuse::test
