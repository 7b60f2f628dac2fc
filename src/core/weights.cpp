// The layout of quantized weights: checking it and narrowing it.
#include "core/weights.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/views.hpp"
#include "formats/list.hpp"

namespace moefuse::core {
namespace {

using formats::ceil_div;
using formats::FormatInfo;

// Keeps the arithmetic on a matrix's indices within an int.
constexpr std::int64_t kMaxExtent = 1 << 24;

[[noreturn]] void refuse(std::string_view name, std::string_view problem) {
  throw std::invalid_argument(fmt::format("{}{}", name, problem));
}

// The view's type, or the one-byte type that its U8 stands for.
DType resolve_dtype(const TensorView& view, std::span<const DType> allowed, const std::string& name) {
  if (view.dtype == DType::kU8) {
    const auto byte_type = std::ranges::find(allowed, 1, size_of);
    if (byte_type != allowed.end()) return *byte_type;
  }
  require_dtype(view, allowed, name);
  return view.dtype;
}

// One of the three tensors. A format that allows it no type must not be given it.
formats::Strided describe_part(const Quantized& weights, const TensorView& part, std::span<const DType> allowed,
                               const std::string& name) {
  const std::string_view format = to_string(weights.format);
  if (allowed.empty()) {
    if (part.present()) refuse(name, fmt::format(" was given, but {} weights have none", format));
    return {};
  }
  if (!part.present()) refuse(name, fmt::format(" is missing; {} weights need it", format));
  require_memory(part, name);
  if (part.device != weights.data.device) {
    refuse(name,
           fmt::format(" is on {}, but the data is on {}", to_string(part.device), to_string(weights.data.device)));
  }
  formats::Strided result = strided(part);
  result.dtype = resolve_dtype(part, allowed, name);
  return result;
}

void require_data_shape(const Quantized& weights, const FormatInfo& info, std::string_view name) {
  const TensorView& data = weights.data;
  if (data.rank < 0 || data.rank > kMaxRank) require_memory(data, name);
  if (data.rank != 3) refuse(name, fmt::format(" has shape {}; expected [E, N, K]", shape_text(data.sizes())));
  if (weights.unpacked_codes && !info.unpacked_codes) {
    refuse(name, fmt::format(".unpacked_codes is set, but {} weights have no such form", info.name));
  }
  if (std::ranges::max(data.sizes()) > kMaxExtent) {
    refuse(name, fmt::format(" has shape {}; no size may exceed {}", shape_text(data.sizes()), kMaxExtent));
  }
  const std::int64_t row_bits = data.shape[2] * 8 * size_of(info.data_type);
  const std::int64_t group_bits = std::int64_t{info.group} * (weights.unpacked_codes ? 8 : info.code_bits);
  if (row_bits % group_bits != 0) {
    refuse(name, fmt::format(" has shape {}; a row of {} must hold whole groups of {} weights, {} bytes each",
                             shape_text(data.sizes()), info.name, info.group, group_bits / 8));
  }
}

void require_block_and_origin(const Quantized& weights, const FormatInfo& info, std::string_view name) {
  const BlockShape block = info.scale_block(weights.block);
  if (block.rows < 1 || block.cols < 0 || block.cols > kMaxExtent) {
    refuse(name, fmt::format(".block is {} x {}; expected at least 1 row, and from 0 (the whole row) to {} columns",
                             block.rows, block.cols, kMaxExtent));
  }
  const Origin origin = weights.origin;
  if (origin.row < 0 || origin.col < 0 || origin.row_step < 1 || origin.col > kMaxExtent ||
      origin.row + (weights.rows() * origin.row_step) > 2 * kMaxExtent) {
    refuse(name, fmt::format(".origin is row {}, column {}, step {}; expected a place in a matrix and a positive step",
                             origin.row, origin.col, origin.row_step));
  }
  if (origin.col % info.group != 0) {
    refuse(name, fmt::format(".origin.col is {}; expected a multiple of {}", origin.col, info.group));
  }
}

// The shape of the scales from the first of the whole matrix to the last that `weights` use.
std::array<std::int64_t, 3> scales_reached(const Quantized& weights, BlockShape block) {
  const Origin origin = weights.origin;
  const std::int64_t rows = weights.rows() == 0 ? 0 : origin.row + ((weights.rows() - 1) * origin.row_step) + 1;
  return {weights.experts(), ceil_div<std::int64_t>(rows, block.rows),
          block.cols == 0 ? 1 : ceil_div<std::int64_t>(origin.col + weights.cols(), block.cols)};
}

void require_swizzle(const TensorView& scales, const FormatInfo& info, std::string_view name) {
  if (info.group == 1) refuse(name, fmt::format(".scale_layout is swizzled, but {} has no group scales", info.name));
  if (scales.shape[1] % 128 != 0 || scales.shape[2] % 4 != 0) {
    refuse(name, fmt::format(".scales has shape {}; swizzled scales are padded to multiples of 128 rows and 4 columns",
                             shape_text(scales.sizes())));
  }
  if (scales.shape[0] > 0 && !scales.slice(0, 0, 1).is_dense()) {
    refuse(name, ".scales has gaps; each expert's swizzled scales must be dense");
  }
}

}  // namespace

void require_shapes(const Quantized& weights, std::string_view name) {
  const FormatInfo info = formats::info(weights.format);
  require_data_shape(weights, info, name);
  require_block_and_origin(weights, info, name);

  const TensorView& global = weights.global_scale;
  if (info.global_scale && global.present() && (global.rank != 1 || global.shape[0] != weights.experts())) {
    refuse(name,
           fmt::format(".global_scale has shape {}; expected [{}]", shape_text(global.sizes()), weights.experts()));
  }

  const TensorView& scales = weights.scales;
  if (info.scale_types.empty() || !scales.present()) return;
  const BlockShape block = info.scale_block(weights.block);
  const auto needed = scales_reached(weights, block);
  const bool swizzled = weights.scale_layout != ScaleLayout::kPlain;
  // Without an origin nothing explains spare scales: they would mean a wrong block shape or format.
  const bool exact = !swizzled && weights.origin.row == 0 && weights.origin.col == 0 && weights.origin.row_step == 1;
  const auto suits = [&](int axis) {
    return scales.shape[axis] == needed[axis] || (!exact && axis > 0 && scales.shape[axis] > needed[axis]);
  };
  if (scales.rank != 3 || !suits(0) || !suits(1) || !suits(2)) {
    refuse(name, fmt::format(".scales has shape {}; expected {}{}, one for every {} x {} of {} x {} {} weights",
                             shape_text(scales.sizes()), exact ? "" : "at least ", shape_text(needed), block.rows,
                             block.cols == 0 ? weights.cols() : block.cols, weights.rows(), weights.cols(), info.name));
  }
  if (swizzled) require_swizzle(scales, info, name);
}

formats::Matrix describe(const Quantized& weights, std::string_view name) {
  static constexpr std::array kGlobalScaleTypes{DType::kF32};
  const FormatInfo info = formats::info(weights.format);
  const auto part = [&](const TensorView& view, std::span<const DType> allowed, std::string_view field) {
    return describe_part(weights, view, allowed, fmt::format("{}.{}", name, field));
  };
  formats::Matrix matrix{
      .format = weights.format,
      .data = part(weights.data, std::span(&info.data_type, 1), "data"),
      .scales = part(weights.scales, info.scale_types, "scales"),
      .global_scale =
          part(weights.global_scale, std::span(kGlobalScaleTypes).first(info.global_scale ? 1 : 0), "global_scale"),
      .block = weights.block,
      .origin = weights.origin,
      .unpacked_codes = weights.unpacked_codes};
  require_shapes(weights, name);
  matrix.experts = static_cast<int>(weights.experts());
  matrix.rows = static_cast<int>(weights.rows());
  matrix.cols = static_cast<int>(weights.cols());
  if (weights.scale_layout != ScaleLayout::kPlain) matrix.swizzled_cols = static_cast<int>(weights.scales.shape[2]);
  return matrix;
}

Quantized crop_scales(Quantized weights) {
  const FormatInfo info = formats::info(weights.format);
  if (info.scale_types.empty()) weights.origin = {};
  if (info.scale_types.empty() || !weights.scales.present() || weights.scale_layout != ScaleLayout::kPlain) {
    return weights;
  }
  const BlockShape block = info.scale_block(weights.block);
  const auto reached = scales_reached(weights, block);
  Origin& origin = weights.origin;
  TensorView& scales = weights.scales;

  if (block.rows == 1 || weights.rows() == 0) {
    scales = scales.slice(1, weights.rows() == 0 ? 0 : origin.row, weights.rows(), origin.row_step);
    origin.row = 0;
    origin.row_step = 1;
  } else {
    scales = scales.slice(1, origin.row / block.rows, reached[1] - (origin.row / block.rows));
    origin.row %= block.rows;
  }
  const int first_col = block.cols == 0 ? 0 : origin.col / block.cols;
  scales = scales.slice(2, first_col, reached[2] - first_col);
  origin.col = block.cols == 0 ? 0 : origin.col % block.cols;
  return weights;
}

}  // namespace moefuse::core
