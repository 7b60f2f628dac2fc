#include "reference/expert.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <numeric>
#include <vector>

#include "reference/host_tensor.hpp"
#include "reference/quantizer.hpp"
#include "reference/weights.hpp"

namespace moefuse::reference {
namespace {

// Narrower sums have too few terms for rounding errors to average out, or for the terms not to cancel.
constexpr std::int64_t kNarrow = 128;

double activate(const Activation& activation, double gate, double up) {
  const double alpha = activation.alpha;
  const double beta = activation.beta;
  const double limit = activation.limit;
  const double clipped_up = std::clamp(up, -limit, limit) + beta;
  switch (activation.kind) {
    case Activation::Kind::kSwiGLU: return std::min(gate, limit) * sigmoid(alpha * std::min(gate, limit)) * clipped_up;
    case Activation::Kind::kSwiGLUStep: return std::min(gate * sigmoid(alpha * gate), limit) * clipped_up;
    case Activation::Kind::kGeGLU: return gate * std::erfc(-gate / std::numbers::sqrt2) / 2 * up;
    case Activation::Kind::kGeGLUTanh:
      return gate * sigmoid(2 * std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate)) * up;
    case Activation::Kind::kSiTU:
      return alpha * std::tanh(gate / alpha) * sigmoid(gate) * (beta == 0 ? up : beta * std::tanh(up / beta));
    case Activation::Kind::kReLU2: break;
  }
  return std::max(up, 0.0) * std::max(up, 0.0);
}

float parameter(const TensorView& per_expert, std::int64_t expert, float absent) {
  return static_cast<float>(HostTensor(pick(per_expert, expert)).value_or(0, absent));
}

// factors * (x W^T) + bias. No factors means ones.
Matrix project(const Weights& weights, const TensorView& bias, const Matrix& x, std::span<const double> factors) {
  Matrix y = weights.multiply(x);
  const Matrix offsets = bias.present() ? read(bias) : Matrix(1, y.cols());
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    const double factor = factors.empty() ? 1 : factors[row];
    for (std::int64_t col = 0; col < y.cols(); ++col) y[row][col] = factor * y[row][col] + offsets[0][col];
  }
  return y;
}

double root_mean_square(std::span<const double> values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / std::ssize(values));
}

// How far a right kernel's activations may lie from ours before it rounds them. Hopper's FP8 accumulator keeps about
// 14 bits; other sums are as good as FP32, and then a fast exponential or tanh is the larger error.
std::vector<double> doubt(const Activation& activation, Precision precision, std::span<const double> gate,
                          std::span<const double> up) {
  const double relative = precision == Precision::kFP8 ? 0x1p-10 : 0x1p-13;
  const double typical_gate = root_mean_square(gate);
  const double typical_up = root_mean_square(up);
  std::vector<double> result(up.size());
  for (std::size_t i = 0; i < up.size(); ++i) {
    const double value = activate(activation, gate[i], up[i]);
    const double other_gate = gate[i] + relative * (std::abs(gate[i]) + typical_gate);
    const double other_up = up[i] + relative * (std::abs(up[i]) + typical_up);
    result[i] = std::abs(activate(activation, other_gate, up[i]) - value) +
                std::abs(activate(activation, gate[i], other_up) - value) + relative * std::abs(value);
  }
  return result;
}

// Independent moves of the operands, through columns of the given norms.
double moved_distance(std::span<const double> moves, std::span<const double> norms) {
  double squares = 0;
  for (std::size_t i = 0; i < moves.size(); ++i) squares += moves[i] * norms[i] * moves[i] * norms[i];
  return std::sqrt(squares);
}

double sum_of_terms(std::span<const double> operands, std::span<const double> norms) {
  double sum = 0;
  for (std::size_t i = 0; i < operands.size(); ++i) sum += std::abs(operands[i]) * norms[i];
  return sum;
}

}  // namespace

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

Expected run_expert(const ExpertWeights& weights, const ExpertsOptions& options, std::int64_t expert, const Matrix& x,
                    std::span<const double> input_factors) {
  const Activation activation{.kind = options.activation.kind,
                              .alpha = parameter(weights.alpha, expert, options.activation.alpha),
                              .beta = parameter(weights.beta, expert, options.activation.beta),
                              .limit = parameter(weights.limit, expert, options.activation.limit)};
  const Quantizer quantizer{.precision = *options.precision,
                            .power_of_two_scales = options.power_of_two_scales,
                            .calibrated_scale = parameter(weights.down_input_scale, expert, 0)};

  const Matrix up = project({weights.up, expert}, pick(weights.up_bias, expert), x, input_factors);
  const Matrix gate = weights.gate ? project({*weights.gate, expert}, pick(weights.gate_bias, expert), x, input_factors)
                                   : Matrix(up.rows(), up.cols());
  const Weights down(weights.down, expert);
  const bool narrow = std::min(x.cols(), down.cols()) < kNarrow;
  const std::vector<double> norms = narrow || quantizer.quantizes() ? down.column_norms() : std::vector<double>();

  Matrix operands(up.rows(), up.cols());
  std::vector<double> slack(up.rows());
#pragma omp taskloop default(shared) num_tasks(32) if (up.rows() * up.cols() > (1 << 13))
  for (std::size_t row = 0; row < slack.size(); ++row) {
    std::vector<double> values(up.cols());
    for (std::int64_t col = 0; col < up.cols(); ++col) values[col] = activate(activation, gate[row][col], up[row][col]);
    std::ranges::copy(quantizer.operands(values), operands[row].begin());
    if (narrow) slack[row] += 0x1p-8 * sum_of_terms(operands[row], norms);
    if (quantizer.quantizes()) {
      const std::vector<double> doubts = doubt(activation, quantizer.precision, gate[row], up[row]);
      slack[row] += moved_distance(quantizer.play(values, doubts), norms);
    }
  }
  return {.values = project(down, pick(weights.down_bias, expert), operands, {}), .slack = std::move(slack)};
}

}  // namespace moefuse::reference
