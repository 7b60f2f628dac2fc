// Where things lie in an expert's packed row: its header, the panels of gate and up, then those of down.
//
// A gated panel holds 32 channels of gate and then the same channels of up, so that it can be activated alone.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/panel.hpp"
#include "formats/portable.hpp"
#include "moefuse/experts.hpp"

namespace moefuse::cpu {

inline constexpr int kHalfPanel = kPanelRows / 2;

struct ExpertHeader {
  float alpha;
  float beta;
  float limit;
  float down_input_scale;
};

// A panel is this header, then its rows' biases if the bank has any, then its groups.
struct PanelHeader {
  std::array<float, 2> global_scales;  // of each half
};

// Of one matrix product. Offsets count bytes.
struct MatrixLayout {
  int panels = 0;
  int cols = 0;  // padded to whole groups
  std::int64_t offset = 0;
  std::int64_t panel_bytes = 0;

  [[nodiscard]] std::int64_t panel_offset(int panel) const { return offset + (panel * panel_bytes); }
};

struct Layout {
  explicit Layout(const ExpertsConfig& config);

  static constexpr int kBiasOffset = kCacheLine;  // in a panel

  PanelKernels kernels;
  int groups_offset;       // in a panel
  int channels_per_panel;  // of gate_up
  MatrixLayout gate_up;
  MatrixLayout down;  // its columns start at config.block_offset, which aligns its groups with the scale blocks
  std::size_t expert_bytes;
};

template <class Int>
constexpr Int round_up(Int value, Int multiple) {
  return formats::ceil_div(value, multiple) * multiple;
}

}  // namespace moefuse::cpu
