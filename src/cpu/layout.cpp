#include "cpu/layout.hpp"

#include "backend/calls.hpp"

namespace moefuse::cpu {

Layout::Layout(const ExpertsConfig& config)
    : kernels(panel_kernels(config.format)),
      groups_offset(kBiasOffset + (config.has_bias ? int{sizeof(PerRow<float>)} : 0)),
      channels_per_panel(config.options.activation.gated() ? kHalfPanel : kPanelRows) {
  static_assert(sizeof(ExpertHeader) <= kCacheLine && sizeof(PanelHeader) <= kBiasOffset);
  std::int64_t end = kCacheLine;
  const auto append = [&](int panels, int cols) {
    const int groups = formats::ceil_div(cols, kernels.group_cols);
    const MatrixLayout matrix{.panels = panels,
                              .cols = groups * kernels.group_cols,
                              .offset = end,
                              .panel_bytes = groups_offset + (std::int64_t{groups} * kernels.group_bytes)};
    end = matrix.panel_offset(panels);
    return matrix;
  };
  gate_up = append(formats::ceil_div(config.intermediate, channels_per_panel), config.hidden);
  down = append(formats::ceil_div(config.hidden, kPanelRows), config.block_offset + config.intermediate);
  expert_bytes = round_up(static_cast<std::size_t>(end), backend::kAlignment);
}

}  // namespace moefuse::cpu
