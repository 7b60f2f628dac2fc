#include "cpu/plan.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "formats/route_slots.hpp"

namespace moefuse::cpu {
namespace {

using backend::BankCall;
using backend::ForwardCall;

// Negative if the bank does not hold the id.
std::int64_t expert_in(const BankCall& bank, std::int64_t id) {
  std::int64_t expert = -1;
  if (bank.expert_map != nullptr) {
    if (id >= 0 && id < bank.map_size) expert = bank.expert_map[id];
  } else if (id >= bank.first_expert) {
    expert = id - bank.first_expert;
  }
  return expert < bank.config.experts ? expert : -1;
}

Target target_of(const ForwardCall& call, std::int64_t id) {
  for (int bank = 0; bank < call.bank_count && !call.banks()[bank].shared; ++bank) {
    const std::int64_t expert = expert_in(call.banks()[bank], id);
    if (expert >= 0) return {static_cast<std::int16_t>(bank), static_cast<std::int16_t>(expert)};
  }
  return {};
}

int shared_banks(const backend::LayerShape& shape) {
  const auto banks = shape.banks();
  return static_cast<int>(std::count_if(banks.begin(), banks.end(), [](const BankCall& bank) { return bank.shared; }));
}

// `routes` are sorted by expert.
Plan cut_into_tiles(std::span<Route> routes, std::span<Tile> room) {
  std::size_t tiles = 0;
  for (int i = 0; i < std::ssize(routes); ++i) {
    if (i == 0 || routes[i].expert != routes[i - 1].expert || room[tiles - 1].count == kMaxTileRoutes) {
      room[tiles++] = {.first = i, .count = 0};
    }
    ++room[tiles - 1].count;
  }
  return {routes, room.first(tiles)};
}

}  // namespace

std::int64_t Plan::most_tiles(std::int64_t routes, int experts) {
  return std::min<std::int64_t>(routes, experts) + (routes / kMaxTileRoutes);
}

int slots_per_token(const backend::LayerShape& shape) { return shape.top_k + shared_banks(shape); }

void find_targets(const ForwardCall& call, std::span<Target> targets) {
  const int first_shared = call.bank_count - shared_banks(call);
  auto next = targets.begin();
  for (int token = 0; token < call.tokens; ++token) {
    for (int slot = 0; slot < call.top_k; ++slot) {
      *next++ = target_of(call, formats::route_id(call.ids, call.weights, token, slot));
    }
    for (int bank = first_shared; bank < call.bank_count; ++bank) *next++ = {.bank = static_cast<std::int16_t>(bank)};
  }
}

float slot_weight(const ForwardCall& call, int token, int slot, Target target) {
  if (slot < call.top_k) return formats::route_weight(call.ids, call.weights, token, slot);
  const float* weights = call.banks()[target.bank].shared_weights;
  return weights != nullptr ? weights[token] : 1;
}

Plan plan_bank(const ForwardCall& call, std::span<const Target> targets, int bank, const Plan& room) {
  const ExpertsConfig& config = call.banks()[bank].config;
  std::array<int, kMaxExperts + 1> next{};
  for (const Target target : targets) {
    if (target.bank == bank) ++next[target.expert + 1];
  }
  std::partial_sum(next.begin(), next.begin() + config.experts + 1, next.begin());

  const int slots = slots_per_token(call);
  for (int row = 0; row < std::ssize(targets); ++row) {
    const Target target = targets[row];
    if (target.bank != bank) continue;
    const int token = row / slots;
    const float weight = weights_its_input(call.banks()[bank]) ? slot_weight(call, token, row % slots, target) : 1;
    room.routes[next[target.expert]++] = {
        .expert = target.expert, .token = token, .result_row = row, .input_weight = weight};
  }
  return cut_into_tiles(room.routes.first(next[config.experts]), room.tiles);
}

Plan plan_groups(const backend::GroupedCall& call, const Plan& room) {
  const bool masked = call.starts == nullptr;
  int planned = 0;
  for (int expert = 0; expert < call.bank.config.experts; ++expert) {
    const int first = masked ? expert * call.capacity : std::clamp(call.starts[expert], 0, call.rows);
    // Groups that overlap could otherwise add up to more routes than there is room for.
    const int most = std::min(masked ? call.capacity : call.rows - first, call.rows - planned);
    const int end = first + std::clamp(call.counts[expert], 0, most);
    for (int row = first; row < end; ++row) {
      room.routes[planned++] = {.expert = expert, .token = row, .result_row = row, .input_weight = 1};
    }
  }
  return cut_into_tiles(room.routes.first(planned), room.tiles);
}

}  // namespace moefuse::cpu
