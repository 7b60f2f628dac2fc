// Chooses each token's experts and their weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "moefuse/tensor.hpp"

namespace moefuse {

enum class Scoring : std::uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

Scoring parse_scoring(std::string_view name);
std::string_view to_string(Scoring scoring);

// Logits, scores and biases are FP32 throughout. Ties go to the lower expert.
struct RouterConfig {
  int top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  // Experts form `groups` equal runs, of which the best `top_groups` compete. A group scores the sum of its two
  // best biased scores, or its best score when there is no bias.
  int groups = 1;
  int top_groups = 1;
  bool normalize = true;  // divide the chosen scores by their sum
  float scale = 1;        // multiplies the weights last
};

// Every one is optional. Vectors are F32 [E].
struct RouterTables {
  TensorView bias;          // added to the scores for the choice alone, never to the weights
  TensorView expert_scale;  // multiplies an expert's weight
  TensorView hash_table;    // I32 or I64 [vocabulary, top_k]: fixes the choice by token id
};

// Dense [T, top_k].
struct RouterOutput {
  MutableView ids;      // I32
  MutableView weights;  // F32
};

// Keeps the views in `tables`, not copies of them.
class Router {
 public:
  explicit Router(const RouterConfig& config, const RouterTables& tables = {});

  [[nodiscard]] const RouterConfig& config() const { return config_; }
  [[nodiscard]] const RouterTables& tables() const { return tables_; }

  // `logits` are F32, BF16 or F16 [T, E]. A hash table needs `token_ids`, I32 or I64 [T]; a token id outside the
  // table gets ids of -1.
  void route(const TensorView& logits, const RouterOutput& out, const TensorView& token_ids = {},
             Stream stream = {}) const;

 private:
  RouterConfig config_;
  RouterTables tables_;
};

// The linear map from tokens to logits.
struct Projection {
  TensorView weight;  // [E, H] with contiguous rows, in the tokens' type or F32
  TensorView bias;    // F32 [E], optional
};

// logits (dense F32 [T, E]) = x (BF16 or F16 [T, H]) times the projection, summed in FP32.
// A token's logits do not depend on the rest of the batch.
void router_logits(const TensorView& x, const Projection& projection, const MutableView& logits, Stream stream = {});

}  // namespace moefuse
