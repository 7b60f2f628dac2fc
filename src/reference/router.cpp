// Logits, and the choice of experts by sorting.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <utility>
#include <vector>

#include "reference/expert.hpp"
#include "reference/host_tensor.hpp"
#include "reference/numbers.hpp"
#include "reference/reference.hpp"
#include "reference/weights.hpp"

namespace moefuse::reference {
namespace {

std::vector<double> scores_of(std::span<const double> logits, Scoring scoring) {
  const double largest = *std::ranges::max_element(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - largest);
  std::vector<double> scores;
  for (const double logit : logits) {
    const double softplus = std::max(logit, 0.0) + std::log1p(std::exp(-std::abs(logit)));
    switch (scoring) {
      case Scoring::kSoftmax: scores.push_back(std::exp(logit - largest) / total); break;
      case Scoring::kSigmoid: scores.push_back(sigmoid(logit)); break;
      case Scoring::kSqrtSoftplus: scores.push_back(std::sqrt(softplus)); break;
    }
  }
  return scores;
}

struct Choice {
  std::vector<std::int64_t> chosen;
  double margin = kInfinity;
};

// Ties go to the lower index.
Choice choose_best(std::span<const double> merits, std::size_t count) {
  Choice choice{.chosen = std::vector<std::int64_t>(merits.size())};
  std::vector<std::int64_t>& order = choice.chosen;
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t i) { return std::pair(-merits[i], i); });
  if (count < order.size()) choice.margin = merits[order[count - 1]] - merits[order[count]];
  order.resize(count);
  return choice;
}

// Takes the experts outside the best groups out of the contest, and returns the groups' margin.
double keep_best_groups(std::span<double> merits, const RouterConfig& config, bool biased) {
  const std::size_t size = merits.size() / config.groups;
  std::vector<double> group_merits(config.groups);
  for (std::size_t group = 0; group < group_merits.size(); ++group) {
    const std::span<const double> members = merits.subspan(group * size, size);
    for (const std::int64_t i : choose_best(members, biased && size > 1 ? 2 : 1).chosen) {
      group_merits[group] += members[i];
    }
  }
  const Choice kept = choose_best(group_merits, config.top_groups);
  for (std::size_t expert = 0; expert < merits.size(); ++expert) {
    if (std::ranges::count(kept.chosen, expert / size) == 0) merits[expert] = -kInfinity;
  }
  return kept.margin;
}

Choice choose_by_score(std::span<const double> logits, std::span<const double> scores, const RouterConfig& config,
                       const HostTensor& bias) {
  const bool by_logits = config.scoring == Scoring::kSoftmax && !bias.present();
  std::vector<double> merits(scores.size());
  for (std::int64_t i = 0; i < std::ssize(merits); ++i) {
    const double merit = by_logits ? logits[i] : scores[i] + bias.value_or(i, 0);
    merits[i] = std::isnan(merit) ? -kInfinity : merit;
  }
  const double group_margin = keep_best_groups(merits, config, bias.present());
  Choice choice = choose_best(merits, config.top_k);
  choice.margin = std::min(choice.margin, group_margin);
  return choice;
}

Choice choose_by_hash(const HostTensor& table, double token_id, std::int64_t experts, int top_k) {
  Choice choice{.chosen = std::vector<std::int64_t>(top_k, -1)};
  if (token_id < 0 || token_id >= static_cast<double>(table.view().shape[0])) return choice;
  for (int slot = 0; slot < top_k; ++slot) {
    const double id = table(static_cast<std::int64_t>(token_id), slot);
    if (id >= 0 && id < static_cast<double>(experts)) choice.chosen[slot] = static_cast<std::int64_t>(id);
  }
  return choice;
}

}  // namespace

Matrix router_logits(const TensorView& x, const Projection& projection, const Sample& sample) {
  const Weights weights({.data = projection.weight.batched()}, 0);
  const HostTensor bias(projection.bias);
  const Matrix tokens = read(x, sample);
  Matrix logits;
#pragma omp parallel
#pragma omp single
  logits = weights.multiply(tokens);
  for (std::int64_t row = 0; row < logits.rows(); ++row) {
    for (std::int64_t expert = 0; expert < logits.cols(); ++expert) logits[row][expert] += bias.value_or(expert, 0);
  }
  return logits;
}

Routing route(const Matrix& logits, const RouterConfig& config, const RouterTables& tables,
              const TensorView& token_ids) {
  const HostTensor bias(tables.bias);
  const HostTensor expert_scale(tables.expert_scale);
  const HostTensor hash_table(tables.hash_table);
  const HostTensor tokens(token_ids);
  Routing routing{.ids = Tensor(DType::kI32, {logits.rows(), config.top_k}),
                  .weights = Tensor(DType::kF32, {logits.rows(), config.top_k})};
  for (std::int64_t row = 0; row < logits.rows(); ++row) {
    const std::vector<double> scores = scores_of(logits[row], config.scoring);
    const Choice choice = hash_table.present() ? choose_by_hash(hash_table, tokens(row), logits.cols(), config.top_k)
                                               : choose_by_score(logits[row], scores, config, bias);
    double total = 1e-20;
    for (const std::int64_t id : choice.chosen) total += id < 0 ? 0 : scores[id];
    const double factor = config.normalize ? config.scale / total : config.scale;
    for (int slot = 0; slot < config.top_k; ++slot) {
      const std::int64_t id = choice.chosen[slot];
      const double weight = id < 0 ? 0 : scores[id] * factor * expert_scale.value_or(id, 1);
      routing.ids.values<std::int32_t>()[row * config.top_k + slot] = static_cast<std::int32_t>(id);
      routing.weights.values<float>()[row * config.top_k + slot] = static_cast<float>(weight);
    }
    routing.margins.push_back(choice.margin);
  }
  return routing;
}

}  // namespace moefuse::reference
