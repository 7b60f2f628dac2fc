// Checks a bank's weights before they are packed.
#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "backend/backend.hpp"

namespace moefuse::layer {

// All of ExpertWeights but its three matrices.
inline constexpr auto kVectors = std::to_array<std::pair<std::string_view, TensorView ExpertWeights::*>>({
    {"gate_bias", &ExpertWeights::gate_bias},
    {"up_bias", &ExpertWeights::up_bias},
    {"down_bias", &ExpertWeights::down_bias},
    {"alpha", &ExpertWeights::alpha},
    {"beta", &ExpertWeights::beta},
    {"limit", &ExpertWeights::limit},
    {"down_input_scale", &ExpertWeights::down_input_scale},
});

// Calls `f(name, view)` for each tensor of `weights`, absent ones too.
template <class Weights, class F>
void for_each_tensor(Weights& weights, const F& f) {
  const auto matrix = [&](std::string_view name, auto& quantized) {
    f(name, quantized.data);
    f(name, quantized.scales);
    f(name, quantized.global_scale);
  };
  if (weights.gate) matrix("gate", *weights.gate);
  matrix("up", weights.up);
  matrix("down", weights.down);
  for (const auto& [name, member] : kVectors) f(name, weights.*member);
}

// Checks that the types, shapes and scale blocks suit `config`, for any number of experts. Reads no element.
backend::PackCall describe_weights(const ExpertWeights& weights, const ExpertsConfig& config);

// Refuses biases and per-expert parameters that are out of range. Messages count experts from `first_expert`.
void check_vector_values(const ExpertWeights& weights, const ExpertsConfig& config, int first_expert,
                         backend::Queue queue);

// Refuses weights that are NaN or overflow BF16. They are on the queue's device.
void check_matrix_values(const backend::PackCall& call, int first_expert, backend::Queue queue);

}  // namespace moefuse::layer
