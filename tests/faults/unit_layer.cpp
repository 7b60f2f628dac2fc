#include "faults/unit_layer.hpp"

#include <algorithm>
#include <cmath>

namespace moefuse::test {
namespace {

// NF3 has no zero, so its last group is pairs of the smallest levels, which cancel, and then the value twice.
void spell_without_zeros(const TensorView& group, double value) {
  edit_elements(group, [&](const Extents& at, double) {
    return at[2] >= 30 ? value : value * (at[2] % 2 == 0 ? 0.128 : -0.128);
  });
}

TensorView repeat_rows(TensorView one_row, std::int64_t rows) {
  one_row.shape[1] = rows;
  one_row.strides[1] = 0;
  return one_row;
}

// Expert e has values[e mod size] in its last column.
Quantized unit_matrix(const BankCase& bank, int rows, int cols, const std::vector<double>& values, Problem& owner) {
  const Recipe& recipe = bank.recipe;
  const Tensor floats = zeros(DType::kF32, {bank.experts, 1, cols});
  for (int expert = 0; expert < bank.experts; ++expert) {
    const double value = values[expert % values.size()];
    set_element(floats, {expert, 0, cols - 1}, value);
    if (recipe.format == Format::kNF3)
      spell_without_zeros(floats.view().slice(0, expert, 1).slice(2, cols - 32, 32), value);
  }
  Quantized matrix = owner.quantized(floats, recipe);
  matrix.data = repeat_rows(matrix.data, rows);
  const int block_rows = recipe.has_blocks() ? recipe.block.rows : 1;
  if (matrix.scales.present()) matrix.scales = repeat_rows(matrix.scales, (rows + block_rows - 1) / block_rows);
  return matrix;
}

Case with_slots(Case c, const Slots& slots) {
  if (c.ids.empty()) c.top_k = static_cast<int>(slots.ids.size());
  return c;
}

void route(Problem& problem, const Case& c, const Slots& slots) {
  if (!c.ids.empty()) return;
  const Shape shape{c.tokens, std::ssize(slots.ids)};
  problem.routes = {.ids = problem.keep(tensor_of(c.id_type, shape, slots.ids)),
                    .weights = problem.keep(tensor_of(DType::kF32, shape, slots.weights))};
}

}  // namespace

Case unit_case(const Recipe& recipe) { return {.banks = {{.recipe = recipe}}, .tokens = 3}; }

ExpertWeights unit_weights(const Case& c, Problem& owner, double up) {
  const BankCase& bank = c.banks[0];
  const double step = bank.recipe.format == Format::kNF3 ? 1.0 / 64 : 1.0 / 32;  // both copies count in this sum
  return {.gate = unit_matrix(bank, bank.intermediate, c.hidden, {32}, owner),
          .up = unit_matrix(bank, bank.intermediate, c.hidden, {up}, owner),
          .down = unit_matrix(bank, c.hidden, bank.intermediate, {step, 2 * step, 3 * step, 4 * step}, owner)};
}

Problem unit_layer(const Case& c, const Slots& slots, double up) {
  Problem problem = make_call(with_slots(c, slots));
  problem.description = "unit layer " + problem.description;
  route(problem, c, slots);
  std::vector<double> token(c.hidden);
  token.back() = 1;
  problem.x.values = problem.keep(tensor_of(problem.x.values.dtype, {c.tokens, c.hidden}, token));
  if (c.quantized_input) edit_elements(problem.x.scales, [](const Extents&, double) { return 1; });
  problem.banks[0].weights = unit_weights(c, problem, up);
  return problem;
}

Problem dense_layer(const Case& c, const Slots& slots) {
  Problem problem = make_problem(with_slots(c, slots));
  route(problem, c, slots);
  return problem;
}

::testing::AssertionResult is_everywhere(const TensorView& out, double value) {
  const double step = value == 0 ? 0 : std::ldexp(1.0, std::ilogb(value) - 7);
  const reference::Matrix actual = reference::read(out);
  const std::span<const double> values = actual.values();
  const auto wrong = std::ranges::find_if(values, [&](double got) { return !(std::abs(got - value) <= step); });
  if (wrong == values.end()) return ::testing::AssertionSuccess();
  const std::int64_t index = wrong - values.begin();
  return ::testing::AssertionFailure() << "row " << index / actual.cols() << ", column " << index % actual.cols()
                                       << " is " << *wrong << ", not " << value;
}

::testing::AssertionResult gives(double value, const Case& c, const Slots& slots, Device device,
                                 const RunOptions& options) {
  const Problem unit = unit_layer(c, slots);
  ::testing::AssertionResult verdict = is_everywhere(Runner(unit, device, options).run(), value);
  if (!verdict) return verdict << ": " << unit.description;
  return meets_contract(dense_layer(c, slots), device, options);
}

}  // namespace moefuse::test
