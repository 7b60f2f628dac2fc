// The oracle: a Mixture-of-Experts layer in float64, as plain loops that share no code with the back ends.
// It reads tensors of any strides on any device, and trusts that the library has accepted their shapes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "moefuse/experts.hpp"
#include "moefuse/router.hpp"

namespace moefuse::reference {

// Dense, row-major and zero at first.
class Matrix {
 public:
  Matrix() = default;
  Matrix(std::int64_t rows, std::int64_t cols)
      : rows_(rows), cols_(cols), values_(static_cast<std::size_t>(rows * cols)) {}

  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::int64_t cols() const { return cols_; }
  [[nodiscard]] std::span<double> values() { return values_; }
  [[nodiscard]] std::span<const double> values() const { return values_; }
  [[nodiscard]] std::span<double> operator[](std::int64_t row) { return values().subspan(row * cols_, cols_); }
  [[nodiscard]] std::span<const double> operator[](std::int64_t row) const {
    return values().subspan(row * cols_, cols_);
  }

 private:
  std::int64_t rows_ = 0;
  std::int64_t cols_ = 0;
  std::vector<double> values_;
};

// The tokens to work on: row i of a result belongs to token sample[i]. Empty means every token.
using Sample = std::vector<std::int64_t>;

// Up to `count` tokens, evenly spread, with the first and the last among them.
Sample spread_sample(std::int64_t tokens, std::int64_t count);

// A tensor [T, n] of any type. A vector [T] gives one column.
Matrix read(const TensorView& tensor, const Sample& sample = {});

// One expert's exact weights, [N, K].
Matrix dequantize(const Quantized& weights, std::int64_t expert);

// The operands that a precision makes of activations.
Matrix round_activations(const Matrix& x, const ExpertsOptions& options);

// A moefuse::Bank, with the weights that it was packed from.
struct Bank {
  ExpertWeights weights;
  ExpertsOptions options;
  Placement placement;
  bool shared = false;
  TensorView shared_weights;  // [T]
  TensorView shared_gate;     // [1, H]: weights a shared expert by sigmoid(x . gate)
};

struct ForwardOptions {
  double scale = 1;
  TensorView add;
  Sample sample;
  // Whether precisions fp8, mxfp8 and nvfp4 quantize the input and the intermediate. Nothing else is ever rounded.
  bool quantize_activations = true;
};

struct Expected {
  Matrix values;
  // The L2 distance that each row is excused, or empty for none. It covers intermediate values so near a tie of their
  // quantizer that a right kernel may round them the other way, and the sum of |terms| of a layer narrower than 128.
  std::vector<double> slack;
};

// scale * routed experts + shared experts + add.
Expected forward(std::span<const Bank> banks, const Input& x, const Routes& routes, const ForwardOptions& options = {});

// [sampled tokens, E].
Matrix router_logits(const TensorView& x, const Projection& projection, const Sample& sample = {});

struct Routing {
  Tensor ids;      // I32 [T, k] on the CPU, best first
  Tensor weights;  // F32 [T, k]
  // How near each token came to other experts: the least gap between a chosen and a rejected expert or group, in
  // biased scores (in logits for a softmax without bias). Infinite where there is no contest.
  std::vector<double> margins;

  [[nodiscard]] Routes routes() const { return {.ids = ids, .weights = weights}; }
};

// `token_ids` has one id for each row of `logits`.
Routing route(const Matrix& logits, const RouterConfig& config, const RouterTables& tables = {},
              const TensorView& token_ids = {});

// Limits on relative L2 error.
struct Bounds {
  double whole = 0;  // holds from kWholeBoundRows rows that are not zero
  double row = 0;
};

inline constexpr std::int64_t kWholeBoundRows = 32;
// For a whole fp8 layer on Gaussian data, against activations that were not quantized.
inline constexpr double kFp8LayerBound = 0.048;

// The numerical contract, against forward() with its activations quantized.
Bounds bounds(Precision precision);

struct Comparison {
  double whole = 0;  // relative L2 errors, with nothing excused; infinite where a value is not finite
  double worst_row = 0;
  double beyond_slack = 0;  // what is left of `whole` once the slack is excused
  std::vector<std::int64_t> failed_rows;
  bool passed = false;
};

Comparison compare(const Matrix& actual, const Expected& expected, Bounds bounds);

}  // namespace moefuse::reference
