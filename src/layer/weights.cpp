#include "layer/weights.hpp"

#include <algorithm>

#include "core/views.hpp"
#include "core/weights.hpp"
#include "formats/list.hpp"
#include "formats/strided.hpp"
#include "layer/checks.hpp"
#include "layer/config.hpp"
#include "layer/staging.hpp"

namespace moefuse {
namespace layer {
namespace {

using formats::Matrix;
using formats::Strided;

Matrix describe_matrix(std::string_view name, const Quantized& weights, const ExpertsConfig& config, Axis experts,
                       Axis rows, Axis cols) {
  const Matrix matrix = core::describe(weights, name);
  if (matrix.format != config.format) {
    refuse("{} is in {}, but the bank is in {}", name, to_string(matrix.format), to_string(config.format));
  }
  if (matrix.experts != experts.size || matrix.rows != rows.size || matrix.cols != cols.size) {
    refuse("{} holds [{}, {}, {}] weights, but must hold {}", name, matrix.experts, matrix.rows, matrix.cols,
           shape_text({experts, rows, cols}));
  }
  if (formats::info(config.format).block_scales && weights.block != config.block) {
    refuse("{} has scale blocks of {}x{}, but the bank's are {}x{}", name, weights.block.rows, weights.block.cols,
           config.block.rows, config.block.cols);
  }
  return matrix;
}

// Back ends keep one scale for each run of rows, and count runs from row -offset.
void check_row_runs(std::string_view name, const Matrix& matrix, int offset) {
  const auto block_of = [&](int row) {
    return (matrix.origin.row + (std::int64_t{row} * matrix.origin.row_step)) / matrix.block.rows;
  };
  for (int run = -(offset % kFp8RowRun); run < matrix.rows; run += kFp8RowRun) {
    const int first = std::max(run, 0);
    const int last = std::min(run + kFp8RowRun, matrix.rows) - 1;
    if (block_of(first) != block_of(last)) {
      refuse("rows {} to {} of {} cross a scale block, but must share one: cut the matrices at multiples of {}", first,
             last, name, kFp8RowRun);
    }
  }
}

void check_first_blocks(std::string_view name, const Matrix& matrix, int offset) {
  if (matrix.origin.col % matrix.block.cols != 0) {
    refuse("{} starts at column {}, but must start at a scale block, a multiple of {}", name, matrix.origin.col,
           matrix.block.cols);
  }
  check_row_runs(name, matrix, offset);
}

void check_scale_blocks(const backend::PackCall& call) {
  const int offset = call.config.block_offset;
  if (call.down.origin.col % kFp8Group != offset) {
    refuse("down starts {} columns into a scale block, but the bank's block_offset is {}",
           call.down.origin.col % kFp8Group, offset);
  }
  if (call.config.options.activation.gated()) check_first_blocks("gate", call.gate, offset);
  check_first_blocks("up", call.up, offset);
  check_row_runs("down", call.down, 0);
}

Strided describe_vector(std::string_view name, const TensorView& view, DTypes dtypes, Axes axes) {
  if (!view.present()) return {};
  check_dtype(name, view, dtypes);
  check_shape(name, view, axes);
  return core::strided(view);
}

Strided describe_bias(std::string_view name, const TensorView& view, const ExpertsConfig& config, Axes axes) {
  if (view.present() && !config.has_bias) refuse("{} is given, but the bank was configured without has_bias", name);
  return describe_vector(name, view, kFloatTypes, axes);
}

// Calls `check(name, value)` for each element of [E] or [E, n], and adds the expert to its refusal.
template <class Check>
void check_values(std::string_view name, const TensorView& view, int first_expert, backend::Queue queue,
                  const Check& check) {
  if (!view.present()) return;
  const Tensor fetched = view.device.is_cuda() ? copy_to(view, Device::cpu(), stream_to_read(view, queue)) : Tensor();
  const Strided values = core::strided(view.device.is_cuda() ? TensorView(fetched.view()) : view);
  const std::int64_t channels = view.rank == 2 ? view.shape[1] : 1;
  for (int expert = 0; expert < view.shape[0]; ++expert) {
    const std::string label = fmt::format("{} of expert {}", name, first_expert + expert);
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      check(label, formats::load_float(values, expert, channel));
    }
  }
}

}  // namespace

backend::PackCall describe_weights(const ExpertWeights& weights, const ExpertsConfig& config) {
  const bool gated = config.options.activation.gated();
  if (gated && !weights.gate) refuse("gate is missing, but the activation is gated; only ReLU2 has no gate");
  if (!gated && (weights.gate || weights.gate_bias.present())) refuse("a gate is given, but ReLU2 has none");

  const Axis experts{"E", weights.up.experts()};
  const Axis hidden{"H", config.hidden};
  const Axis intermediate{"I", config.intermediate};
  const backend::PackCall call{
      .config = config,
      .gate = gated ? describe_matrix("gate", *weights.gate, config, experts, intermediate, hidden) : Matrix(),
      .up = describe_matrix("up", weights.up, config, experts, intermediate, hidden),
      .down = describe_matrix("down", weights.down, config, experts, hidden, intermediate),
      .gate_bias = describe_bias("gate_bias", weights.gate_bias, config, {experts, intermediate}),
      .up_bias = describe_bias("up_bias", weights.up_bias, config, {experts, intermediate}),
      .down_bias = describe_bias("down_bias", weights.down_bias, config, {experts, hidden}),
      .alpha = describe_vector("alpha", weights.alpha, {DType::kF32}, {experts}),
      .beta = describe_vector("beta", weights.beta, {DType::kF32}, {experts}),
      .limit = describe_vector("limit", weights.limit, {DType::kF32}, {experts}),
      .down_input_scale = describe_vector("down_input_scale", weights.down_input_scale, {DType::kF32}, {experts})};
  if (has_scale_blocks(config)) check_scale_blocks(call);
  return call;
}

void check_vector_values(const ExpertWeights& weights, const ExpertsConfig& config, int first_expert,
                         backend::Queue queue) {
  const auto check = [&](std::string_view name, const TensorView& view, const auto& rule) {
    check_values(name, view, first_expert, queue, rule);
  };
  check("gate_bias", weights.gate_bias, check_finite);
  check("up_bias", weights.up_bias, check_finite);
  check("down_bias", weights.down_bias, check_finite);
  check("alpha", weights.alpha,
        [&](std::string_view name, float alpha) { check_alpha(name, alpha, config.options.activation.kind); });
  check("beta", weights.beta, check_finite);
  check("limit", weights.limit, check_limit);
  check("down_input_scale", weights.down_input_scale, check_input_scale);
}

void check_matrix_values(const backend::PackCall& call, int first_expert, backend::Queue queue) {
  if (call.config.options.activation.gated()) core::refuse_bad_weights(call.gate, "gate", queue, first_expert);
  core::refuse_bad_weights(call.up, "up", queue, first_expert);
  core::refuse_bad_weights(call.down, "down", queue, first_expert);
}

}  // namespace layer

ExpertWeights ExpertWeights::slice_experts(std::int64_t first, std::int64_t count) const {
  ExpertWeights slice = *this;
  if (gate) slice.gate = gate->slice_experts(first, count);
  slice.up = up.slice_experts(first, count);
  slice.down = down.slice_experts(first, count);
  for (const auto& [name, member] : layer::kVectors) {
    if ((this->*member).present()) slice.*member = (this->*member).slice(0, first, count);
  }
  return slice;
}

}  // namespace moefuse
