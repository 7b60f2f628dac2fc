#include "layer/config.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "backend/backend.hpp"
#include "core/views.hpp"
#include "core/weights.hpp"
#include "formats/list.hpp"
#include "layer/checks.hpp"
#include "layer/names.hpp"

namespace moefuse {
namespace layer {
namespace {

constexpr Names<Precision, 5> kPrecisions{"precision", {"bf16", "f16", "fp8", "mxfp8", "nvfp4"}};

void check_activation(const Activation& activation) {
  if (activation.kind > Activation::Kind::kReLU2) {
    refuse("activation.kind is {}, which is no Activation::Kind", static_cast<int>(activation.kind));
  }
  check_alpha("activation.alpha", activation.alpha, activation.kind);
  check_finite("activation.beta", activation.beta);
  check_limit("activation.limit", activation.limit);
}

void check_precision(const formats::FormatInfo& format, Precision precision) {
  if (std::find(format.precisions.begin(), format.precisions.end(), precision) != format.precisions.end()) return;
  std::vector<std::string_view> names;
  for (const Precision supported : format.precisions) names.push_back(to_string(supported));
  refuse("precision is {}, but {} weights run with {}", to_string(precision), format.name, core::alternatives(names));
}

void check_grouped_width(std::string_view name, int width, const formats::FormatInfo& format) {
  check_width(name, width);
  if (width % format.group != 0) {
    refuse("{} is {}, but must be a multiple of {} for {} weights", name, width, format.group, format.name);
  }
}

void check_blocks(const ExpertsConfig& config) {
  if (!has_scale_blocks(config)) {
    if (config.block_offset != 0) refuse("block_offset is {}, but must be 0 without scale blocks", config.block_offset);
    return;
  }
  const BlockShape block = config.block;
  if (block.rows <= 0 || block.rows % kFp8RowRun != 0 || block.cols <= 0 || block.cols % kFp8Group != 0) {
    refuse("the scale block is {}x{}, but must be per channel, or a multiple of {} rows by a multiple of {} columns",
           block.rows, block.cols, kFp8RowRun, kFp8Group);
  }
  if (config.block_offset < 0 || config.block_offset >= kFp8Group || config.block_offset % kWidthStep != 0) {
    refuse("block_offset is {}, but must be a multiple of {} from 0 to {}", config.block_offset, kWidthStep,
           kFp8Group - kWidthStep);
  }
}

}  // namespace

int activation_group(Precision precision) {
  switch (precision) {
    case Precision::kFP8: return kFp8Group;
    case Precision::kMXFP8: return formats::Mxfp4::kGroup;
    case Precision::kNVFP4: return formats::Nvfp4::kGroup;
    default: return 1;
  }
}

bool has_scale_blocks(const ExpertsConfig& config) {
  return formats::info(config.format).block_scales && config.block != BlockShape::per_channel();
}

void check_finite(std::string_view name, float value) {
  if (!std::isfinite(value)) refuse("{} is {}, but must be finite", name, value);
}

void check_alpha(std::string_view name, float alpha, Activation::Kind kind) {
  check_finite(name, alpha);
  if (kind == Activation::Kind::kSiTU && alpha == 0) refuse("{} is 0, but SiTU divides by it", name);
}

void check_limit(std::string_view name, float limit) {
  if (!(limit > 0)) refuse("{} is {}, but must be positive; infinity is no limit", name, limit);
}

void check_input_scale(std::string_view name, float scale) {
  if (!std::isfinite(scale) || scale < 0) {
    refuse("{} is {}, but must be finite and positive, or 0 to find one per token", name, scale);
  }
}

void check_options(const ExpertsOptions& options) {
  check_activation(options.activation);
  if (options.precision) kPrecisions.check(*options.precision);
  check_input_scale("input_scale", options.input_scale);
}

void check_config(const ExpertsConfig& config) {
  const formats::FormatInfo format = formats::info(config.format);
  if (format.format != config.format) refuse("format is {}, which is no Format", static_cast<int>(config.format));
  check_range("the number of experts", config.experts, 1, kMaxExperts);
  check_grouped_width("the hidden size", config.hidden, format);
  check_grouped_width("the intermediate size", config.intermediate, format);
  check_options(config.options);
  check_precision(format, config.precision());
  check_blocks(config);
}

}  // namespace layer

Precision parse_precision(std::string_view name) { return layer::kPrecisions.parse(name); }
std::string_view to_string(Precision precision) { return layer::kPrecisions.name(precision); }
Precision default_precision(Format format) { return formats::info(format).precisions.front(); }

ExpertsConfig ExpertsConfig::of(const ExpertWeights& weights, const ExpertsOptions& options) {
  const formats::Matrix up = core::describe(weights.up, "up");
  ExpertsConfig config{
      .format = up.format,
      .experts = up.experts,
      .hidden = up.cols,
      .intermediate = up.rows,
      .has_bias = weights.gate_bias.present() || weights.up_bias.present() || weights.down_bias.present(),
      .block = weights.up.block,
      .options = options};
  if (layer::has_scale_blocks(config)) config.block_offset = weights.down.origin.col % layer::kFp8Group;
  return config;
}

std::optional<std::string> why_unsupported(const ExpertsConfig& config) {
  try {
    layer::check_config(config);
    return std::nullopt;
  } catch (const std::invalid_argument& refusal) {
    return refusal.what();
  }
}

std::size_t packed_bytes(const ExpertsConfig& config, Device device) {
  layer::check_config(config);
  return backend::experts_on(device).packed_bytes(config);
}

}  // namespace moefuse
