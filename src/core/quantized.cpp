// Format names, and the views that can be taken of quantized weights.
#include "moefuse/quantized.hpp"

#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "core/views.hpp"
#include "core/weights.hpp"
#include "formats/list.hpp"

namespace moefuse {
namespace {

// The bits that one weight takes in `data`.
int stored_bits(const Quantized& weights) {
  return weights.unpacked_codes ? 8 : formats::info(weights.format).code_bits;
}

int element_bits(Format format) { return 8 * size_of(formats::info(format).data_type); }

// Takes gate and up with slice(first, count, step).
template <class Slice>
auto split(std::int64_t rows, GateUpOrder order, std::string_view name, const Slice& slice) {
  if (rows % 2 != 0) {
    throw std::invalid_argument(fmt::format("{} has {} channels; gate and up need an even number", name, rows));
  }
  const std::int64_t half = rows / 2;
  if (order == GateUpOrder::kInterleaved) return std::pair(slice(0, half, 2), slice(half > 0 ? 1 : 0, half, 2));
  const std::int64_t gate = order == GateUpOrder::kGateFirst ? 0 : half;
  return std::pair(slice(gate, half, 1), slice(half - gate, half, 1));
}

}  // namespace

Format parse_format(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Format format : formats::kFormats) {
    if (to_string(format) == name) return format;
    names.push_back(to_string(format));
  }
  throw std::invalid_argument(fmt::format("format is '{}'; expected {}", name, core::alternatives(names)));
}

std::string_view to_string(Format format) { return formats::info(format).name; }

double bits_per_weight(Format format) {
  const formats::FormatInfo info = formats::info(format);
  return info.code_bits + (info.group > 1 ? 8.0 * size_of(info.scale_types.front()) / info.group : 0);
}

Quantized Quantized::plain(const TensorView& weights) {
  core::require_dtype(weights, std::array{DType::kBF16, DType::kF16}, "an unquantized weight");
  return {.format = weights.dtype == DType::kF16 ? Format::kF16 : Format::kBF16, .data = weights};
}

std::int64_t Quantized::cols() const { return data.shape[2] * element_bits(format) / stored_bits(*this); }

Quantized Quantized::slice_experts(std::int64_t first, std::int64_t count) const {
  core::require_shapes(*this, "weights");
  Quantized part = *this;
  for (TensorView* view : {&part.data, &part.scales, &part.global_scale}) {
    if (view->present()) *view = view->slice(0, first, count);
  }
  return part;
}

Quantized Quantized::slice_rows(std::int64_t first, std::int64_t count, int step) const {
  core::require_shapes(*this, "weights");
  Quantized part = *this;
  part.data = data.slice(1, first, count, step);
  part.origin.row += static_cast<int>(first) * origin.row_step;
  if (count > 1) part.origin.row_step *= step;
  return core::crop_scales(part);
}

Quantized Quantized::slice_cols(std::int64_t first, std::int64_t count) const {
  core::require_shapes(*this, "weights");
  const int unit = std::lcm(8, formats::info(format).group);
  if (first < 0 || count < 0 || count > cols() - first || first % unit != 0 || count % unit != 0) {
    throw std::invalid_argument(
        fmt::format("cannot take {} columns from {} of {} {} columns; both must be multiples of {}, and in range",
                    count, first, cols(), to_string(format), unit));
  }
  const auto elements = [&](std::int64_t weights) { return weights * stored_bits(*this) / element_bits(format); };
  Quantized part = *this;
  part.data = data.slice(2, elements(first), elements(count));
  part.origin.col += static_cast<int>(first);
  return core::crop_scales(part);
}

std::pair<Quantized, Quantized> split_gate_up(const Quantized& fused, GateUpOrder order) {
  return split(fused.rows(), order, "the fused weight",
               [&](std::int64_t first, std::int64_t count, int step) { return fused.slice_rows(first, count, step); });
}

std::pair<TensorView, TensorView> split_gate_up(const TensorView& fused_bias, GateUpOrder order) {
  if (!fused_bias.present()) return {};
  return split(fused_bias.shape[1], order, "the fused bias", [&](std::int64_t first, std::int64_t count, int step) {
    return fused_bias.slice(1, first, count, step);
  });
}

Quantized QuantizedTensor::view() const {
  return {.format = format, .data = data, .scales = scales, .global_scale = global_scale, .block = block};
}

}  // namespace moefuse
