// The router on the CPU. It is under a hundredth of a layer's arithmetic, so its loops are left to the compiler.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "backend/backend.hpp"
#include "core/routing.hpp"

namespace moefuse::backend {
namespace {

using routing::kOutOfRace;
using routing::Rank;

// A thread takes kTile tokens by kTile experts, and widens them to FP32 kStretch columns at a time, within L1.
constexpr int kTile = 16;
constexpr int kStretch = 256;
using Stretch = std::array<float, kStretch>;

// Pads with zeros beyond the row's end.
void widen(const void* row, DType dtype, int first, int hidden, Stretch& out) {
  const int count = std::min(kStretch, hidden - first);
  const auto widen_from = [&](DType constant) {
    for (int i = 0; i < count; ++i) out[i] = formats::load_float(row, constant, first + i);
  };
  switch (dtype) {
    case DType::kBF16: widen_from(DType::kBF16); break;
    case DType::kF16: widen_from(DType::kF16); break;
    default: widen_from(DType::kF32); break;
  }
  std::fill(out.begin() + count, out.end(), 0.0F);
}

// The order of the sum is spelled out: it lets the compiler use vectors, and is the same for every token.
[[gnu::noinline]] float dot(const Stretch& a, const Stretch& b) {
  constexpr int kLanes = 16;
  std::array<float, kLanes> sums{};
  for (int first = 0; first < kStretch; first += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[first + lane] * b[first + lane];
  }
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

void logits_tile(const LogitsCall& call, std::int64_t first_token, int first_row) {
  const auto tokens = static_cast<int>(std::min<std::int64_t>(kTile, call.tokens - first_token));
  const int rows = std::min(kTile, routing::weight_rows(call) - first_row);
  std::array<std::array<float, kTile>, kTile> sums{};
  std::array<Stretch, kTile> x;
  Stretch weight;
  for (int col = 0; col < call.hidden; col += kStretch) {
    for (int t = 0; t < tokens; ++t)
      widen(routing::row_of(call.x, first_token + t), call.x.dtype, col, call.hidden, x[t]);
    for (int r = 0; r < rows; ++r) {
      widen(routing::weight_row(call, first_row + r), call.weight.dtype, col, call.hidden, weight);
      for (int t = 0; t < tokens; ++t) sums[t][r] += dot(x[t], weight);
    }
  }
  for (int r = 0; r < rows; ++r) {
    const routing::LogitColumn column(call, first_row + r);
    for (int t = 0; t < tokens; ++t) column.store(first_token + t, sums[t][r]);
  }
}

// The first of the best ranks, which leaves the race; -1 if none is left.
int take_best(std::span<Rank> ranks) {
  const auto best = std::ranges::max_element(ranks);
  if (*best == kOutOfRace) return -1;
  *best = kOutOfRace;
  return static_cast<int>(best - ranks.begin());
}

void keep_best_groups(const RouteCall& call, std::span<Rank> ranks) {
  const int size = call.experts / call.config.groups;
  std::array<Rank, kMaxExperts> storage;
  const std::span groups = std::span(storage).first(call.config.groups);
  for (std::size_t group = 0; group < groups.size(); ++group) {
    routing::GroupRank rank;
    for (const Rank member : ranks.subspan(group * size, size)) rank.add(member);
    groups[group] = rank.result(call.bias != nullptr);
  }
  for (int kept = 0; kept < call.config.top_groups; ++kept) take_best(groups);
  for (std::size_t group = 0; group < groups.size(); ++group) {
    if (groups[group] != kOutOfRace) std::ranges::fill(ranks.subspan(group * size, size), kOutOfRace);
  }
}

routing::SoftmaxTerms softmax_terms(std::span<const float> logits) {
  const float largest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  return {.largest = largest, .sum = static_cast<float>(sum)};
}

void choose_by_rank(const RouteCall& call, std::span<const float> logits, routing::SoftmaxTerms softmax,
                    std::span<std::int32_t> ids) {
  std::array<Rank, kMaxExperts> storage;
  const std::span ranks = std::span(storage).first(call.experts);
  for (int e = 0; e < call.experts; ++e) {
    ranks[e] = call.bias == nullptr ? routing::rank_of(logits[e])
                                    : routing::biased_rank(logits[e], call.bias[e], call.config.scoring, softmax);
  }
  if (call.config.top_groups < call.config.groups) keep_best_groups(call, ranks);
  for (std::int32_t& id : ids) id = take_best(ranks);
}

void route_token(const RouteCall& call, std::int64_t token) {
  const RouterConfig& config = call.config;
  std::array<float, kMaxExperts> storage;
  const std::span logits = std::span(storage).first(call.experts);
  for (int e = 0; e < call.experts; ++e) logits[e] = formats::load_float(call.logits, 0, token, e);
  const auto softmax = config.scoring == Scoring::kSoftmax ? softmax_terms(logits) : routing::SoftmaxTerms{};

  const std::span ids(call.ids + (token * config.top_k), config.top_k);
  if (call.hash_table.data == nullptr) {
    choose_by_rank(call, logits, softmax, ids);
  } else {
    for (int slot = 0; slot < config.top_k; ++slot) ids[slot] = routing::hashed_expert(call, token, slot);
  }

  const std::span weights(call.weights + (token * config.top_k), config.top_k);
  float sum = 0;
  for (int slot = 0; slot < config.top_k; ++slot) {
    weights[slot] = ids[slot] < 0 ? 0 : routing::score_of(logits[ids[slot]], config.scoring, softmax);
    sum += weights[slot];
  }
  for (int slot = 0; slot < config.top_k; ++slot)
    weights[slot] = routing::weight_of(call, ids[slot], weights[slot], sum);
}

class CpuRouter final : public RouterBackend {
 public:
  void logits(const LogitsCall& call, Queue /*queue*/) const override {
    const int row_tiles = formats::ceil_div(routing::weight_rows(call), kTile);
    const std::int64_t tiles = formats::ceil_div<std::int64_t>(call.tokens, kTile) * row_tiles;
#pragma omp parallel for schedule(static) if (tiles > 1)
    for (std::int64_t tile = 0; tile < tiles; ++tile) {
      logits_tile(call, tile / row_tiles * kTile, static_cast<int>(tile % row_tiles) * kTile);
    }
  }

  void route(const RouteCall& call, Queue /*queue*/) const override {
#pragma omp parallel for schedule(static) if (call.tokens > 16)
    for (int token = 0; token < call.tokens; ++token) route_token(call, token);
  }
};

}  // namespace

const RouterBackend& cpu_router() {
  static const CpuRouter kInstance;
  return kInstance;
}

}  // namespace moefuse::backend
