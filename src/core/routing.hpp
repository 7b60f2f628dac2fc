// The rules by which every router projects, scores, ranks and weights experts.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "backend/calls.hpp"
#include "formats/strided.hpp"

namespace moefuse::routing {

// On a GPU these two are within two ulps and have no branch, so that the scores of several experts overlap.
MOEFUSE_HD float quotient(float dividend, float divisor) {
#ifdef __CUDA_ARCH__
  return __fdividef(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

MOEFUSE_HD float square_root(float value) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return std::sqrt(value);
#endif
}

MOEFUSE_HD float sigmoid(float logit) { return quotient(1, 1 + expf(-logit)); }

// Tokens and weights are F32 or a 16-bit type.
MOEFUSE_HD int element_bytes(const backend::Rows& rows) { return rows.dtype == DType::kF32 ? 4 : 2; }

MOEFUSE_HD const std::byte* row_of(const backend::Rows& rows, std::int64_t row) {
  return static_cast<const std::byte*>(rows.data) + (row * rows.stride * element_bytes(rows));
}

// The shared expert's gate, if there is one, counts as the projection's last row.
MOEFUSE_HD int weight_rows(const backend::LogitsCall& call) {
  return call.experts + (call.shared_gate == nullptr ? 0 : 1);
}

MOEFUSE_HD const std::byte* weight_row(const backend::LogitsCall& call, int row) {
  return row < call.experts ? row_of(call.weight, row) : static_cast<const std::byte*>(call.shared_gate);
}

// Where the sums of one weight row go.
class LogitColumn {
 public:
  MOEFUSE_HD LogitColumn(const backend::LogitsCall& call, int row)
      : is_gate_(row >= call.experts),
        out_(is_gate_ ? call.shared_weights : call.logits + row),
        stride_(is_gate_ ? 1 : call.experts),
        bias_(is_gate_ || call.bias == nullptr ? 0 : call.bias[row]) {}

  MOEFUSE_HD void store(std::int64_t token, float sum) const {
    out_[token * stride_] = is_gate_ ? sigmoid(sum) : sum + bias_;
  }

 private:
  bool is_gate_;
  float* out_;
  int stride_;
  float bias_;
};

// What a token's softmax subtracts from each logit, and divides by.
struct SoftmaxTerms {
  float largest = 0;
  float sum = 1;
};

MOEFUSE_HD float score_of(float logit, Scoring scoring, SoftmaxTerms softmax) {
  switch (scoring) {
    case Scoring::kSoftmax: return quotient(expf(logit - softmax.largest), softmax.sum);
    case Scoring::kSigmoid: return sigmoid(logit);
    default: return square_root(logit > 20 ? logit : log1pf(expf(logit)));  // past 20, softplus is its argument in FP32
  }
}

// A float as an integer of the same order. NaN ranks first, so that it reaches the token's weights and output rather
// than hiding. No float has the rank kOutOfRace.
using Rank = std::uint32_t;
inline constexpr Rank kOutOfRace = 0;

MOEFUSE_HD Rank rank_of(float value) {
  const std::uint32_t bits = formats::bits_of(value + 0.0F);  // the sum makes -0 tie with +0
  const Rank rank = bits >> 31 != 0 ? ~bits : bits | 0x8000'0000U;
  return formats::is_nan(value) ? ~Rank{0} : rank;
}

MOEFUSE_HD float value_of(Rank rank) { return formats::float_from(rank >> 31 != 0 ? rank & 0x7FFF'FFFFU : ~rank); }

// Without a bias, experts rank by their logits: every scoring keeps that order, and logits never saturate into ties.
MOEFUSE_HD Rank biased_rank(float logit, float bias, Scoring scoring, SoftmaxTerms softmax) {
  return rank_of(score_of(logit, scoring, softmax) + bias);
}

// Takes in a group's experts in any order.
struct GroupRank {
  Rank best = kOutOfRace;
  Rank second = kOutOfRace;

  MOEFUSE_HD void add(Rank rank) {
    const Rank loser = rank < best ? rank : best;
    best = rank < best ? best : rank;
    second = loser < second ? second : loser;
  }

  [[nodiscard]] MOEFUSE_HD Rank result(bool biased) const {
    return biased && second != kOutOfRace ? rank_of(value_of(best) + value_of(second)) : best;
  }
};

// A token id or an entry that is out of range gives -1.
MOEFUSE_HD int hashed_expert(const backend::RouteCall& call, std::int64_t token, int slot) {
  const std::int64_t token_id = formats::load_int(call.token_ids, 0, token);
  if (token_id < 0 || token_id >= call.vocabulary) return -1;
  const std::int64_t expert = formats::load_int(call.hash_table, 0, token_id, slot);
  return expert >= 0 && expert < call.experts ? static_cast<int>(expert) : -1;
}

// The tiny term keeps the weights finite when all chosen scores underflow.
MOEFUSE_HD float weight_of(const backend::RouteCall& call, int expert, float score, float chosen_sum) {
  if (expert < 0) return 0;
  const float share = call.config.normalize ? quotient(score, chosen_sum + 1e-20F) : score;
  return (call.expert_scale == nullptr ? share : share * call.expert_scale[expert]) * call.config.scale;
}

}  // namespace moefuse::routing
