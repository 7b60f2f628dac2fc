#include "cpu/activation.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace moefuse::cpu {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Unlike 1 + erf and 1 + tanh, these forms keep their precision for negative arguments.
float gelu(float x) { return 0.5F * x * std::erfc(-x / std::numbers::sqrt2_v<float>); }

float gelu_tanh(float x) {
  constexpr float kSqrt2OverPi = std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return x * sigmoid(2 * kSqrt2OverPi * (x + (0.044715F * x * x * x)));
}

float soft_cap(float x, float cap) { return cap * std::tanh(x / cap); }

}  // namespace

// std::min and std::max return their first argument when it is NaN.
void activate(const Activation& activation, const float* gate, const float* up, std::span<float> out) {
  const float alpha = activation.alpha;
  const float beta = activation.beta;
  const float limit = activation.limit;
  const auto swish = [=](float g) { return g * sigmoid(alpha * g); };
  const auto linear = [=](float u) { return std::max(std::min(u, limit), -limit) + beta; };
  const auto apply = [&](auto function) {
    for (std::size_t i = 0; i < out.size(); ++i) out[i] = function(gate[i], up[i]);
  };
  using enum Activation::Kind;
  switch (activation.kind) {
    case kSwiGLU: return apply([&](float g, float u) { return swish(std::min(g, limit)) * linear(u); });
    case kSwiGLUStep: return apply([&](float g, float u) { return std::min(swish(g), limit) * linear(u); });
    case kGeGLU: return apply([](float g, float u) { return gelu(g) * u; });
    case kGeGLUTanh: return apply([](float g, float u) { return gelu_tanh(g) * u; });
    case kSiTU:
      return apply(
          [&](float g, float u) { return soft_cap(g, alpha) * sigmoid(g) * (beta == 0 ? u : soft_cap(u, beta)); });
    case kReLU2: return apply([](float /*g*/, float u) { return std::max(u, 0.0F) * std::max(u, 0.0F); });
  }
}

}  // namespace moefuse::cpu
