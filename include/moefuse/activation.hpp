// The function between an expert's two matrix products.
#pragma once

#include <cstdint>
#include <limits>

namespace moefuse {

inline constexpr float kNoLimit = std::numeric_limits<float>::infinity();

// With g and u the gate and up products, biases added, and clip(u) = clamp(u, -limit, limit):
struct Activation {
  enum class Kind : std::uint8_t {
    kSwiGLU,      // m sigmoid(alpha m) (clip(u) + beta), where m = min(g, limit)
    kSwiGLUStep,  // min(g sigmoid(alpha g), limit) (clip(u) + beta)
    kGeGLU,       // gelu(g) u
    kGeGLUTanh,   // the same, with gelu's tanh approximation
    kSiTU,        // alpha tanh(g / alpha) sigmoid(g) beta tanh(u / beta); beta = 0 leaves u as it is
    kReLU2,       // max(u, 0)^2, with no gate
  };

  Kind kind = Kind::kSwiGLU;
  float alpha = 1;
  float beta = 0;
  float limit = kNoLimit;

  [[nodiscard]] constexpr bool gated() const { return kind != Kind::kReLU2; }
  friend constexpr bool operator==(const Activation&, const Activation&) = default;
};

}  // namespace moefuse
