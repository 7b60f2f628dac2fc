#include "cli/check.hpp"

#include <algorithm>

namespace moefuse::cli {
namespace {

// Below this gap between two experts' scores, the order of an FP32 sum may decide between them.
constexpr double kNearTie = 1e-4;

// One bank an expert, since a checkpoint's experts lie apart.
std::vector<reference::Bank> oracle_banks(const LayerWeights& weights) {
  std::vector<reference::Bank> banks;
  for (const BankWeights& bank : weights.banks) {
    for (std::size_t expert = 0; expert < bank.experts.size(); ++expert) {
      banks.push_back({.weights = bank.experts[expert],
                       .options = bank.config.options,
                       .placement = {.first_expert = bank.shared ? 0 : bank.ids[expert]},
                       .shared = bank.shared,
                       .shared_gate = bank.shared ? weights.shared_gate : TensorView{}});
    }
  }
  return banks;
}

// Those of the layer's least exact bank.
reference::Bounds layer_bounds(const LayerWeights& weights) {
  reference::Bounds widest;
  for (const BankWeights& bank : weights.banks) {
    const reference::Bounds bounds = reference::bounds(bank.config.precision());
    if (bounds.row > widest.row) widest = bounds;
  }
  return widest;
}

Verdict judge(const LayerWeights& weights, const reference::Matrix& actual, const reference::Expected& expected) {
  const reference::Bounds bounds = layer_bounds(weights);
  return {.comparison = reference::compare(actual, expected, bounds), .bounds = bounds, .rows = actual.rows()};
}

// The sampled rows of a tensor, side by side on the CPU.
Tensor gather(const TensorView& tensor, const reference::Sample& sample) {
  if (!tensor.present()) return {};
  std::vector<std::int64_t> shape(tensor.sizes().begin(), tensor.sizes().end());
  shape.front() = std::ssize(sample);
  Tensor rows(tensor.dtype, shape);
  for (std::int64_t row = 0; row < shape.front(); ++row) {
    copy(tensor.slice(0, sample[row], 1), rows.view().slice(0, row, 1));
  }
  return rows;
}

}  // namespace

Verdict check_experts(const LayerWeights& weights, const TensorView& x, const Routes& routes, const TensorView& out,
                      const reference::Sample& sample) {
  return judge(weights, reference::read(out, sample),
               reference::forward(oracle_banks(weights), {.values = x}, routes, {.sample = sample}));
}

Verdict check_moe(const LayerWeights& weights, const TensorView& x, const TensorView& token_ids, const TensorView& out,
                  const reference::Sample& sample) {
  const Tensor tokens = gather(x, sample);
  const reference::Routing routing = reference::route(reference::router_logits(tokens, weights.projection),
                                                      weights.router, weights.tables, gather(token_ids, sample));
  reference::Expected expected = reference::forward(oracle_banks(weights), {.values = tokens}, routing.routes());
  const reference::Matrix actual = reference::read(out, sample);

  std::int64_t near_ties = 0;
  for (const std::int64_t row : judge(weights, actual, expected).comparison.failed_rows) {
    if (!(routing.margins[row] < kNearTie)) continue;
    std::ranges::copy(actual[row], expected.values[row].begin());
    ++near_ties;
  }
  Verdict verdict = judge(weights, actual, expected);
  verdict.near_ties = near_ties;
  return verdict;
}

}  // namespace moefuse::cli
