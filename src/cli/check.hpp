// Compares a layer's output with the oracle's, on a sample of its rows.
#pragma once

#include "moefuse/checkpoint.hpp"
#include "reference/reference.hpp"

namespace moefuse::cli {

struct Verdict {
  reference::Comparison comparison;
  reference::Bounds bounds;
  std::int64_t rows = 0;
  std::int64_t near_ties = 0;  // rows left out because two experts' scores were too close to call
};

Verdict check_experts(const LayerWeights& weights, const TensorView& x, const Routes& routes, const TensorView& out,
                      const reference::Sample& sample);

// The oracle routes the tokens itself.
Verdict check_moe(const LayerWeights& weights, const TensorView& x, const TensorView& token_ids, const TensorView& out,
                  const reference::Sample& sample);

}  // namespace moefuse::cli
