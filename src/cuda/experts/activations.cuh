// The activation functions, on the GPU's fast exponential. Each passes NaN on.
#pragma once

#include <numbers>

#include "cuda/experts/layout.hpp"
#include "cuda/experts/ptx.cuh"

namespace moefuse::cuda {

// fminf and fmaxf would turn a NaN into the bound.
MOEFUSE_DEVICE float cap_above(float value, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}
MOEFUSE_DEVICE float cap_below(float value, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}

// sigmoid(x), given -x log2(e). The approximate tanh would be one instruction less, but has no relative accuracy left
// in the negative tail.
MOEFUSE_DEVICE float sigmoid_of_exponent(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  float result = 1 + exponent;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
}

inline constexpr float kMinusLog2e = -std::numbers::log2e_v<float>;

// With no limit and no beta, which is a third less work.
struct PlainSwiGlu {
  float slope;

  MOEFUSE_DEVICE float operator()(float gate, float up) const { return gate * sigmoid_of_exponent(slope * gate) * up; }
};

// Both forms: the limit caps either the gate or its SiLU.
struct SwiGlu {
  float slope;
  float beta;
  float limit;
  float gate_limit;
  float silu_limit;

  MOEFUSE_DEVICE SwiGlu(const ExpertHeader& expert, bool caps_silu)
      : slope(expert.alpha * kMinusLog2e),
        beta(expert.beta),
        limit(expert.limit),
        gate_limit(caps_silu ? kNoLimit : limit),
        silu_limit(caps_silu ? limit : kNoLimit) {}

  MOEFUSE_DEVICE float operator()(float gate, float up) const {
    const float capped = cap_above(gate, gate_limit);
    const float silu = cap_above(capped * sigmoid_of_exponent(slope * capped), silu_limit);
    return silu * (cap_below(cap_above(up, limit), -limit) + beta);
  }
};

struct GeGlu {
  MOEFUSE_DEVICE float operator()(float gate, float up) const {
    return 0.5F * gate * (1 + erff(gate * (1 / std::numbers::sqrt2_v<float>))) * up;
  }
};

// (1 + tanh(x)) / 2 is sigmoid(2 x).
struct GeGluTanh {
  MOEFUSE_DEVICE float operator()(float gate, float up) const {
    constexpr float kSlope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float> * kMinusLog2e;
    return gate * sigmoid_of_exponent(kSlope * gate * (1 + (0.044715F * gate * gate))) * up;
  }
};

struct SiTu {
  float alpha;
  float beta;

  MOEFUSE_DEVICE float operator()(float gate, float up) const {
    const auto soft_cap = [](float value, float bound) { return bound * tanhf(__fdividef(value, bound)); };
    return soft_cap(gate, alpha) * sigmoid_of_exponent(kMinusLog2e * gate) * (beta == 0 ? up : soft_cap(up, beta));
  }
};

struct SquaredRelu {
  MOEFUSE_DEVICE float operator()(float up) const { return cap_below(up, 0) * cap_below(up, 0); }
};

struct Identity {
  MOEFUSE_DEVICE float operator()(float value) const { return value; }
};

// Calls use(function) with an expert's activation: a function of gate and up, or of up alone.
template <class Use>
MOEFUSE_DEVICE void with_activation(Activation::Kind kind, const ExpertHeader& expert, Use use) {
  using enum Activation::Kind;
  switch (kind) {
    case kSwiGLU:
    case kSwiGLUStep:
      if (expert.limit == kNoLimit && expert.beta == 0) return use(PlainSwiGlu{.slope = expert.alpha * kMinusLog2e});
      return use(SwiGlu(expert, kind == kSwiGLUStep));
    case kGeGLU: return use(GeGlu{});
    case kGeGLUTanh: return use(GeGluTanh{});
    case kSiTU: return use(SiTu{.alpha = expert.alpha, .beta = expert.beta});
    case kReLU2: return use(SquaredRelu{});
  }
}

}  // namespace moefuse::cuda
