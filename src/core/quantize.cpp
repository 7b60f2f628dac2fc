// The calls that read every weight: quantizing, dequantizing and looking for bad ones.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>

#include "core/elementwise.hpp"
#include "core/views.hpp"
#include "core/weights.hpp"
#include "formats/list.hpp"
#include "moefuse/quantized.hpp"

namespace moefuse {
namespace {

using core::Fault;
using core::FaultWord;
using formats::ceil_div;
using formats::Matrix;

struct BadWeight {
  std::int64_t expert;
  std::int64_t row;
  std::int64_t col;
  Fault fault;
};

// Runs search(word), with a fault word on the queue's device, and waits for what it finds.
template <class Search>
std::optional<BadWeight> first_bad_weight(const Matrix& matrix, backend::Queue queue, const Search& search) {
  FaultWord word = core::kNoFault;
  const auto on_host = MutableView::dense(&word, DType::kI64, {1});
  const Tensor on_device = copy_to(on_host, queue.device, queue.stream);
  search(static_cast<FaultWord*>(on_device.view().data));
  copy(on_device, on_host, queue.stream);
  if (word == core::kNoFault) return std::nullopt;
  const auto index = static_cast<std::int64_t>(word / core::kFaultKinds);
  return BadWeight{.expert = index / matrix.cols / matrix.rows,
                   .row = index / matrix.cols % matrix.rows,
                   .col = index % matrix.cols,
                   .fault = static_cast<Fault>(word % core::kFaultKinds)};
}

std::string explain(Fault fault, Format format) {
  switch (fault) {
    case Fault::kNotFinite:
      return formats::info(format).scale_types.empty() ? "is NaN or infinite"
                                                       : "is NaN, has a NaN scale or is too large for BF16";
    case Fault::kNoSuchCode: return fmt::format("has a code above {}", (1 << formats::info(format).code_bits) - 1);
    case Fault::kInexactScale: return "has a scale that E4M3 cannot hold exactly";
    case Fault::kScaleRatio: break;
  }
  const float ratio = formats::visit(format, []<class T>(T) { return T::kMaxScaleRatio; });
  return fmt::format("is in a non-zero group whose scale is more than 2^{} times smaller than another in its row",
                     std::ilogb(ratio));
}

void require_quantizable(const TensorView& weights, const formats::FormatInfo& info, BlockShape block) {
  core::require_memory(weights, "weights");
  core::require_float(weights, "weights");
  const int unit = std::lcm(8, info.group);
  if (weights.rank != 3 || weights.shape[2] % unit != 0) {
    throw std::invalid_argument(fmt::format("weights has shape {}; {} needs [E, N, K] with K a multiple of {}",
                                            core::shape_text(weights.sizes()), info.name, unit));
  }
  if (info.block_scales && (block.rows < 1 || block.cols < 0 || block.cols % 8 != 0)) {
    throw std::invalid_argument(
        fmt::format("block is {} x {}; expected at least 1 row, and columns a multiple of 8 (0 for the whole row)",
                    block.rows, block.cols));
  }
}

void require_output(const TensorView& out, DType dtype, std::span<const std::int64_t> shape, Device device,
                    std::string_view name) {
  core::require_dense(out, name);
  core::require_dtype(out, std::span(&dtype, 1), name);
  if (out.device != device || !std::ranges::equal(out.sizes(), shape)) {
    throw std::invalid_argument(fmt::format("{} is {} on {}; expected {} on {}", name, core::shape_text(out.sizes()),
                                            to_string(out.device), core::shape_text(shape), to_string(device)));
  }
}

QuantizedTensor allocate_for(const TensorView& weights, const formats::FormatInfo& info,
                             const QuantizeOptions& options) {
  const auto allocate = [&](DType dtype, std::initializer_list<std::int64_t> shape) {
    if (!options.allocate) return Tensor(dtype, shape, weights.device);
    Tensor tensor = options.allocate(dtype, shape, weights.device);
    require_output(tensor, dtype, shape, weights.device, "the result of allocate");
    return tensor;
  };
  const std::int64_t experts = weights.shape[0];
  const std::int64_t rows = weights.shape[1];
  const std::int64_t cols = weights.shape[2];
  QuantizedTensor result{.format = info.format, .block = info.block_scales ? options.block : BlockShape{}};
  result.data = allocate(info.data_type, {experts, rows, cols / 8 * info.code_bits / size_of(info.data_type)});
  if (!info.scale_types.empty()) {
    const BlockShape block = info.scale_block(options.block);
    const std::int64_t scale_cols = block.cols == 0 ? 1 : ceil_div<std::int64_t>(cols, block.cols);
    result.scales = allocate(info.scale_types.front(), {experts, ceil_div<std::int64_t>(rows, block.rows), scale_cols});
  }
  if (info.global_scale) result.global_scale = allocate(DType::kF32, {experts});
  return result;
}

}  // namespace

void core::refuse_bad_weights(const Matrix& matrix, std::string_view name, backend::Queue queue, int first_expert) {
  const auto bad = first_bad_weight(
      matrix, queue, [&](FaultWord* word) { elementwise_on(queue.device).find_bad_weight(matrix, word, queue); });
  if (!bad) return;
  throw std::invalid_argument(fmt::format("{}: the weight at expert {}, row {}, column {} {}", name,
                                          first_expert + bad->expert, bad->row, bad->col,
                                          explain(bad->fault, matrix.format)));
}

QuantizedTensor quantize(const TensorView& weights, Format format, const QuantizeOptions& options) {
  const formats::FormatInfo info = formats::info(format);
  require_quantizable(weights, info, options.block);
  QuantizedTensor result = allocate_for(weights, info, options);

  const MutableView wide = info.block_scales ? result.scales : result.global_scale;
  core::QuantizeCall call{.weights = core::strided(weights),
                          .result = core::describe(result, "weights"),
                          .data = static_cast<std::uint8_t*>(result.data.view().data),
                          .scales = result.scales.view().data,
                          .wide_scales = static_cast<float*>(wide.data),
                          .wide_count = wide.elements()};
  const backend::Queue queue{.device = weights.device, .stream = options.stream};
  const auto bad = first_bad_weight(call.result, queue, [&](FaultWord* word) {
    call.fault = word;
    core::elementwise_on(queue.device).quantize(call, queue);
  });
  if (bad) {
    throw std::invalid_argument(fmt::format(
        "weights: the weight at expert {}, row {}, column {} is NaN, infinite or too large; {} holds up to {:g}",
        bad->expert, bad->row, bad->col, info.name,
        formats::visit(format, []<class T>(T) { return T::kLargestWeight; })));
  }
  return result;
}

void dequantize(const Quantized& weights, const MutableView& out, Stream stream) {
  const Matrix matrix = core::describe(weights, "weights");
  const Device device = weights.data.device;
  require_output(out, DType::kF32, std::array{weights.experts(), weights.rows(), weights.cols()}, device, "out");
  core::elementwise_on(device).dequantize(matrix, static_cast<float*>(out.data), {.device = device, .stream = stream});
}

Tensor dequantize(const Quantized& weights, Stream stream) {
  const Matrix matrix = core::describe(weights, "weights");
  Tensor result(DType::kF32, {matrix.experts, matrix.rows, matrix.cols}, weights.data.device);
  dequantize(weights, result, stream);
  synchronize(weights.data.device, stream);
  return result;
}

}  // namespace moefuse
