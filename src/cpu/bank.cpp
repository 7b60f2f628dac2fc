#include "cpu/bank.hpp"

#include <algorithm>
#include <array>

#include "cpu/activation.hpp"
#include "cpu/operands.hpp"
#include "cpu/rows.hpp"

namespace moefuse::cpu {
namespace {

const std::byte* packed_row(const BankJob& job, int expert) {
  return job.bank.packed + (expert * job.bank.packed_stride);
}

const ExpertHeader& header_of(const BankJob& job, int expert) {
  return *reinterpret_cast<const ExpertHeader*>(packed_row(job, expert));
}

std::span<float> intermediate_row(const BankJob& job, std::int64_t route) {
  const int cols = job.layout.down.cols;
  return {job.intermediate + (route * cols), static_cast<std::size_t>(cols)};
}

// One panel times the routes of one tile.
class PanelSums {
 public:
  // operands_of(route) is the row that a route multiplies.
  template <class OperandsOf>
  PanelSums(const BankJob& job, const MatrixLayout& matrix, Tile tile, int panel, OperandsOf operands_of)
      : panel_(packed_row(job, job.plan.routes[tile.first].expert) + matrix.panel_offset(panel)),
        unit_(job.layout.kernels.unit),
        has_bias_(job.bank.config.has_bias) {
    std::array<const float*, kMaxTileRoutes> operands;
    for (int i = 0; i < tile.count; ++i) {
      operands[i] = operands_of(tile.first + i);
      sums_[i].fill(0);
    }
    job.layout.kernels.multiply({.groups = panel_ + job.layout.groups_offset,
                                 .cols = matrix.cols,
                                 .operands = std::span(operands).first(tile.count),
                                 .sums = sums_.data()});
  }

  // The sums of the tile's route i, times the global scales and `factor`, plus the biases.
  [[nodiscard]] PerRow<float> finished(int i, float factor) const {
    const auto& scales = reinterpret_cast<const PanelHeader*>(panel_)->global_scales;
    const auto* biases = reinterpret_cast<const float*>(panel_ + Layout::kBiasOffset);
    PerRow<float> values;
    for (int row = 0; row < kHalfPanel; ++row) values[row] = sums_[i][row] * unit_ * scales[0] * factor;
    for (int row = kHalfPanel; row < kPanelRows; ++row) values[row] = sums_[i][row] * unit_ * scales[1] * factor;
    if (has_bias_) {
      for (int row = 0; row < kPanelRows; ++row) values[row] += biases[row];
    }
    return values;
  }

 private:
  alignas(kCacheLine) std::array<PerRow<float>, kMaxTileRoutes> sums_;
  const std::byte* panel_;
  float unit_;
  bool has_bias_;
};

void run_gate_up(const BankJob& job, Tile tile, int panel) {
  const ExpertsConfig& config = job.bank.config;
  const MatrixLayout& matrix = job.layout.gate_up;
  const PanelSums sums(job, matrix, tile, panel, [&](int route) {
    return job.inputs + (std::int64_t{job.plan.routes[route].token} * matrix.cols);
  });

  const ExpertHeader& header = header_of(job, job.plan.routes[tile.first].expert);
  const Activation activation{config.options.activation.kind, header.alpha, header.beta, header.limit};
  const int first_channel = panel * job.layout.channels_per_panel;
  const int channels = std::min(job.layout.channels_per_panel, config.intermediate - first_channel);
  for (int i = 0; i < tile.count; ++i) {
    const int route = tile.first + i;
    const PerRow<float> values = sums.finished(i, job.plan.routes[route].input_weight);
    activate(activation, values.data(), &values[activation.gated() ? kHalfPanel : 0],
             intermediate_row(job, route).subspan(config.block_offset + first_channel, channels));
  }
}

// A scale may span the whole row, and so several panels.
void finish_intermediate(const BankJob& job, std::int64_t route) {
  const ExpertsConfig& config = job.bank.config;
  const std::span<float> row = intermediate_row(job, route);
  std::fill_n(row.begin(), config.block_offset, 0.0F);
  std::fill(row.begin() + config.block_offset + config.intermediate, row.end(), 0.0F);
  intermediate_operands({.precision = config.precision(),
                         .power_of_two_scales = config.options.power_of_two_scales,
                         .calibrated_scale = header_of(job, job.plan.routes[route].expert).down_input_scale},
                        row);
}

void run_down(const BankJob& job, Tile tile, int panel) {
  const PanelSums sums(job, job.layout.down, tile, panel,
                       [&](int route) { return intermediate_row(job, route).data(); });
  const int first_col = panel * kPanelRows;
  const int cols = std::min(kPanelRows, job.result_cols - first_col);
  for (int i = 0; i < tile.count; ++i) {
    const PerRow<float> values = sums.finished(i, 1);
    store_row(job.results, job.plan.routes[tile.first + i].result_row, first_col, std::span(values).first(cols));
  }
}

}  // namespace

void run_bank(const BankJob& job, const Threads& threads) {
  const auto for_each_panel = [&](int panels, auto run) {
    threads.for_each(std::ssize(job.plan.tiles) * panels, [&](std::int64_t item) {
      run(job, job.plan.tiles[item / panels], static_cast<int>(item % panels));
    });
  };
  for_each_panel(job.layout.gate_up.panels, run_gate_up);
  threads.for_each(std::ssize(job.plan.routes), [&](std::int64_t route) { finish_intermediate(job, route); });
  for_each_panel(formats::ceil_div(job.result_cols, kPanelRows), run_down);
}

}  // namespace moefuse::cpu
