#include "checkpoint/parallel.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

namespace moefuse::checkpoint {
namespace {

Range part_of(Shard shard, int total) {
  const int least = total / shard.size;
  const int extra = total % shard.size;
  return {.first = shard.rank * least + std::min(shard.rank, extra), .count = least + (shard.rank < extra ? 1 : 0)};
}

}  // namespace

void check_shard(std::string_view option, Shard shard, int most, std::string_view reason) {
  if (shard.rank < 0 || shard.rank >= shard.size) {
    throw std::invalid_argument(
        fmt::format("{} is rank {} of {}; expected 0 <= rank < size", option, shard.rank, shard.size));
  }
  if (shard.size > most) {
    throw std::invalid_argument(
        fmt::format("{} has {} ranks; expected at most {}, so that each has {}", option, shard.size, most, reason));
  }
}

Range experts_of(Shard expert_parallel, int experts) {
  check_shard("expert_parallel", expert_parallel, experts, "an expert");
  return part_of(expert_parallel, experts);
}

int channel_step(Format format) {
  if (format == Format::kMXFP4 || format == Format::kNF3) return 32;
  return format == Format::kNVFP4 ? 16 : 8;
}

Range channels_of(Shard shard, int width, Format format) {
  if (shard.size == 1) return {.count = width};
  const int step = channel_step(format);
  const Range steps = part_of(shard, (width + step - 1) / step);
  const int first = std::min(steps.first * step, width);
  return {.first = first, .count = std::min(steps.end() * step, width) - first};
}

ExpertWeights slice_channels(ExpertWeights weights, Range channels) {
  if (channels.count == weights.up.rows()) return weights;
  if (weights.gate) weights.gate = weights.gate->slice_rows(channels.first, channels.count);
  weights.up = weights.up.slice_rows(channels.first, channels.count);
  weights.down = weights.down.slice_cols(channels.first, channels.count);
  for (TensorView* bias : {&weights.gate_bias, &weights.up_bias}) {
    if (bias->present()) *bias = bias->slice(1, channels.first, channels.count);
  }
  if (channels.first != 0) weights.down_bias = {};
  return weights;
}

}  // namespace moefuse::checkpoint
