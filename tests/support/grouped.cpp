#include "support/grouped.hpp"

#include <algorithm>

namespace moefuse::test {
namespace {

// [E * capacity, n] as [E, capacity, n].
template <class View>
View by_expert(const View& rows, int capacity) {
  if (!rows.present() || capacity == 0) return rows;
  View view = rows.batched();
  view.shape = {rows.shape[0] / capacity, capacity, rows.shape[1]};
  view.strides[0] = capacity * rows.strides[0];
  return view;
}

TensorView hold_integers(const std::vector<int>& values, Arena& arena) {
  if (values.empty()) return {};
  return arena.hold(tensor_of(DType::kI32, {std::ssize(values)}, {values.begin(), values.end()}));
}

Tensor run_grouped(const Problem& problem, const Grouping& grouping, Device device, const RunOptions& options) {
  Runner runner(problem, device, {.lend_workspace = false});
  const Experts& experts = runner.banks[0].experts;
  Launch launch{.max_sms = options.max_sms};
  if (options.lend_workspace)
    launch.workspace = runner.arena.workspace(experts.grouped_workspace_bytes(runner.out.shape[0]));
  const Input x{by_expert(runner.x.values, grouping.capacity), by_expert(runner.x.scales, grouping.capacity)};
  const Groups groups{hold_integers(grouping.starts, runner.arena), hold_integers(grouping.counts, runner.arena)};
  experts.forward_grouped(x, groups, by_expert(runner.out, grouping.capacity), launch);
  return runner.result();
}

}  // namespace

Case Grouping::applied_to(Case c) const {
  const auto experts = static_cast<int>(counts.size());
  c.banks[0].experts = experts;
  c.tokens = starts.empty() ? experts * capacity : rows;
  c.top_k = 1;
  c.ids.assign(c.tokens, -1);
  for (int expert = 0; expert < experts; ++expert) {
    const int start = starts.empty() ? expert * capacity : starts[expert];
    const int room = starts.empty() ? capacity : rows - start;
    if (room > 0) std::fill_n(c.ids.begin() + start, std::min(counts[expert], room), expert);
  }
  return c;
}

::testing::AssertionResult grouped_meets_contract(const Problem& problem, const Grouping& grouping, Device device,
                                                  const RunOptions& options) {
  const reference::Matrix ids = reference::read(problem.routes.ids);
  edit_elements(problem.routes.weights, [](const Extents&, double) { return 1; });
  reference::Sample live;
  std::vector<std::int64_t> dead;
  for (std::int64_t row = 0; row < ids.rows(); ++row) (ids[row][0] < 0 ? dead : live).push_back(row);
  for (const std::int64_t row : dead) {
    poison(writable(problem.x.values.slice(0, row, 1)));
    if (problem.x.scales.present()) poison(writable(problem.x.scales.slice(0, row, 1)));
  }
  const Tensor out = run_grouped(problem, grouping, device, options);
  for (const std::int64_t row : dead) {
    if (!same_bits(out.view().slice(0, row, 1), problem.out.slice(0, row, 1))) {
      return ::testing::AssertionFailure() << problem.description << "\n  dead row " << row << " was written";
    }
  }
  return live.empty() ? ::testing::AssertionSuccess() : agrees(problem, out, problem.expected(live), live);
}

}  // namespace moefuse::test
