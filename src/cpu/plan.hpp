// Sorts one bank's work by expert and cuts it into tiles.
#pragma once

#include <cstdint>
#include <span>

#include "backend/calls.hpp"

namespace moefuse::cpu {

// Enough tokens to make decoding a panel a small part of multiplying by it, and few enough for their sums to stay
// in the L1 cache.
inline constexpr int kMaxTileRoutes = 96;

// One token's trip through one expert.
struct Route {
  int expert;
  int token;
  int result_row;
  float input_weight;
};

// Consecutive routes of one expert.
struct Tile {
  int first;
  int count;
};

struct Plan {
  std::span<Route> routes;
  std::span<Tile> tiles;

  static std::int64_t most_tiles(std::int64_t routes, int experts);
};

// Which bank and expert an id names.
struct Target {
  static constexpr std::int16_t kNoBank = -1;
  std::int16_t bank = kNoBank;
  std::int16_t expert = 0;
};

// A layer's slots are each token's top_k routes, then one for each shared bank. `targets` is [tokens, slots].
int slots_per_token(const backend::LayerShape& shape);
void find_targets(const backend::ForwardCall& call, std::span<Target> targets);
float slot_weight(const backend::ForwardCall& call, int token, int slot, Target target);

// Whether a slot's weight scales the expert's input. A shared expert's never does: it is no routing weight.
inline bool weights_its_input(const backend::BankCall& bank) {
  return bank.config.options.weights_on_input && !bank.shared;
}

// These fill the front of `room`, and return that part. A layer's results have one row for each slot of each token.
Plan plan_bank(const backend::ForwardCall& call, std::span<const Target> targets, int bank, const Plan& room);
Plan plan_groups(const backend::GroupedCall& call, const Plan& room);

}  // namespace moefuse::cpu
