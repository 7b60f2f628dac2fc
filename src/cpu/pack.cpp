#include "cpu/pack.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/layout.hpp"
#include "cpu/threads.hpp"
#include "formats/list.hpp"

namespace moefuse::cpu {
namespace {

using backend::PackCall;
using formats::Matrix;
using formats::Strided;

// Where half a panel comes from.
struct Half {
  const Matrix& matrix;
  const Strided& bias;
  int first_row;
};

void pack_header(const PackCall& call, const Layout& layout, int expert, std::byte* packed) {
  const auto own_or = [&](const Strided& values, float fallback) {
    return values.data != nullptr ? formats::load_float(values, expert) : fallback;
  };
  const Activation& activation = call.config.options.activation;
  std::fill(packed, packed + layout.gate_up.offset, std::byte{0});
  std::fill(packed + layout.down.panel_offset(layout.down.panels), packed + layout.expert_bytes, std::byte{0});
  *reinterpret_cast<ExpertHeader*>(packed) = {.alpha = own_or(call.alpha, activation.alpha),
                                              .beta = own_or(call.beta, activation.beta),
                                              .limit = own_or(call.limit, activation.limit),
                                              .down_input_scale = own_or(call.down_input_scale, 0)};
}

void pack_panel(const Layout& layout, const std::array<Half, 2>& halves, int expert, int lead,
                std::span<std::byte> panel) {
  std::memset(panel.data(), 0, panel.size());
  auto* header = reinterpret_cast<PanelHeader*>(panel.data());
  auto* biases = reinterpret_cast<float*>(&panel[Layout::kBiasOffset]);
  for (int h = 0; h < 2; ++h) {
    const Half& half = halves[h];
    const PanelSource source{.matrix = &half.matrix,
                             .expert = expert,
                             .first_row = half.first_row,
                             .rows = std::clamp(half.matrix.rows - half.first_row, 0, kHalfPanel),
                             .panel_row = h * kHalfPanel,
                             .lead = lead};
    layout.kernels.pack(source, &panel[layout.groups_offset]);
    header->global_scales[h] =
        formats::visit(half.matrix.format, [&](auto traits) { return traits.global_scale(half.matrix, expert); });
    if (half.bias.data == nullptr) continue;
    for (int i = 0; i < source.rows; ++i) {
      biases[source.panel_row + i] = formats::load_float(half.bias, expert, half.first_row + i);
    }
  }
}

std::array<Half, 2> whole_panel(const Matrix& matrix, const Strided& bias, int panel) {
  return {Half{matrix, bias, panel * kPanelRows}, Half{matrix, bias, (panel * kPanelRows) + kHalfPanel}};
}

std::array<Half, 2> gate_up_panel(const PackCall& call, int panel) {
  if (!call.config.options.activation.gated()) return whole_panel(call.up, call.up_bias, panel);
  return {Half{call.gate, call.gate_bias, panel * kHalfPanel}, Half{call.up, call.up_bias, panel * kHalfPanel}};
}

}  // namespace

void pack_experts(const PackCall& call) {
  const Layout layout(call.config);
  const std::int64_t experts = call.up.experts;
  const int panels = layout.gate_up.panels + layout.down.panels;
  const Threads threads(experts * call.config.hidden * call.config.intermediate, 0);
  threads.for_each(experts * panels, [&](std::int64_t item) {
    const int expert = static_cast<int>(item / panels);
    const int index = static_cast<int>(item % panels);
    std::byte* packed = call.packed + (expert * call.packed_stride);
    const auto bytes_of = [&](const MatrixLayout& matrix, int panel) {
      return std::span(packed + matrix.panel_offset(panel), matrix.panel_bytes);
    };
    if (index == 0) pack_header(call, layout, expert, packed);
    if (index < layout.gate_up.panels) {
      pack_panel(layout, gate_up_panel(call, index), expert, 0, bytes_of(layout.gate_up, index));
    } else {
      const int panel = index - layout.gate_up.panels;
      pack_panel(layout, whole_panel(call.down, call.down_bias, panel), expert, call.config.block_offset,
                 bytes_of(layout.down, panel));
    }
  });
}

}  // namespace moefuse::cpu
