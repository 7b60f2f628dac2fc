// Finds where one of a call's terms goes.
#pragma once

#include <cstdint>

#include "cuda/experts/params.hpp"
#include "cuda/experts/ptx.cuh"
#include "formats/route_slots.hpp"

namespace moefuse::cuda {

struct Route {
  int token = 0;
  int bank = -1;  // none
  int expert = 0;
  float weight = 0;
};

MOEFUSE_DEVICE Route find_route(const Routing& routing, int term) {
  const int token = static_cast<int>(__umulhi(2 * term, routing.per_token_reciprocal));  // exact below 2^25 terms
  const int slot = term - (token * routing.terms_per_token);
  if (slot >= routing.top_k) {
    const int bank = routing.routed_banks + slot - routing.top_k;
    const float* weights = routing.banks[bank].shared_weights;
    return {.token = token, .bank = bank, .weight = weights == nullptr ? 1 : weights[token]};
  }
  const std::int64_t id = formats::route_id(routing.ids, routing.weights, token, slot);
  const float weight = formats::route_weight(routing.ids, routing.weights, token, slot);
#pragma unroll 1
  for (int index = 0; index < routing.routed_banks && id >= 0; ++index) {
    const BankRouting& bank = routing.banks[index];
    std::int64_t expert = id - bank.first_expert;
    if (bank.expert_map != nullptr) expert = id < bank.map_size ? bank.expert_map[id] : -1;
    if (expert >= 0 && expert < bank.experts) {
      return {.token = token, .bank = index, .expert = static_cast<int>(expert), .weight = weight};
    }
  }
  return {};
}

// What multiplies the expert's output in the token's sum.
MOEFUSE_DEVICE float output_weight(const Routing& routing, const Route& route) {
  const float scale = route.bank < routing.routed_banks ? routing.scale : 1;
  return routing.banks[route.bank].weights_on_input ? scale : scale * route.weight;
}

}  // namespace moefuse::cuda
