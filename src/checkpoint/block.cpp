#include "checkpoint/block.hpp"

#include <fmt/core.h>

#include <array>
#include <tuple>

namespace moefuse::checkpoint {
namespace {

// What precedes a layer's index. The list is explicit because vision towers and draft models have layers too.
constexpr auto kLayerRoots = std::to_array<std::string_view>({
    "model.layers",
    "model.language_model.layers",
    "language_model.model.layers",
    "language_model.layers",
    "backbone.layers",
    "layers",
    "block",
});

constexpr auto kSeparateNames = std::to_array<ModuleNames>({kProjectionNames, {"w1", "w3", "w2"}});

// Every expert in one tensor, and gate fused with up.
constexpr auto kStackedNames = std::to_array<ModuleNames>({
    kFusedNames,
    {.up = "input_linear", .down = "output_linear"},
    {.up = "mlp1_weight", .down = "mlp2_weight"},
});
constexpr ModuleNames kStackedUngatedNames{.up = "experts.up_proj", .down = "experts.down_proj"};

bool has_any(const Shards& shards, const std::string& prefix, const ModuleNames& names) {
  return shards.has_prefix(prefix + std::string(names.up)) || shards.has_prefix(prefix + std::string(names.down));
}

std::string expert_prefix(const std::string& block_prefix, int expert) {
  return fmt::format("{}experts.{}.", block_prefix, expert);
}

}  // namespace

std::vector<const Linear*> StoredExpert::linears() const {
  if (gate) return {&*gate, &up, &down};
  return {&up, &down};
}

std::string find_block(const Shards& shards, const Family& family, int layer) {
  for (const std::string_view block : {family.block, std::string_view(".mlp")}) {
    for (const std::string_view root : kLayerRoots) {
      std::string name = fmt::format("{}.{}{}", root, layer, block);
      if (shards.has_prefix(name + ".")) return name;
    }
  }
  // Reading from here reports the first tensor that is missing.
  return fmt::format("{}.{}{}", kLayerRoots[0], layer, family.block);
}

Block::Block(TensorSource& source, const Config& config, int layer, bool calibrated)
    : source_(source),
      config_(config),
      common_{.fp8_block = config.quantization.fp8_block, .needs_bias = config.has_biases(), .calibrated = calibrated},
      prefix_(find_block(source.shards(), *config.family, layer) + ".") {
  find_experts();
  transposed_ = stacked_ && is_transposed();
}

void Block::find_experts() {
  for (int expert = 0; expert < config_.info.experts; ++expert) {
    for (const ModuleNames& names : kSeparateNames) {
      if (!has_any(source_.shards(), expert_prefix(prefix_, expert), names)) continue;
      names_ = names;
      return;
    }
  }
  for (const ModuleNames& names : kStackedNames) {
    if (!has_any(source_.shards(), prefix_, names)) continue;
    names_ = config_.info.activation.gated() ? names : kStackedUngatedNames;
    stacked_ = true;
    return;
  }
}

// One shape can fit both ways: gate and up's when H = 2I, down's when H = I. The two together never do.
bool Block::is_transposed() const {
  const auto ends_in = [&](std::string_view module, int rows) {
    const TensorView data = source_.view(weights_name(source_, prefix_ + std::string(module)));
    return data.rank == 3 && data.shape[2] == rows;
  };
  const ModelInfo& info = config_.info;
  return info.activation.gated() && ends_in(names_.up, 2 * info.intermediate) && ends_in(names_.down, info.hidden);
}

StoredExpert Block::read(const std::string& prefix, const ModuleNames& names, int width, LinearSpec spec) const {
  const auto read_module = [&](std::string_view module, int rows, int cols) {
    spec.module = prefix + std::string(module);
    spec.rows = rows;
    spec.cols = cols;
    return read_linear(source_, spec);
  };
  const int hidden = config_.info.hidden;
  const bool gated = config_.info.activation.gated();
  const bool fused = gated && names.gate.empty();

  StoredExpert expert;
  if (gated && !fused) expert.gate = read_module(names.gate, width, hidden);
  expert.up = read_module(names.up, fused ? 2 * width : width, hidden);
  expert.down = read_module(names.down, hidden, width);
  if (fused) {
    const bool interleaved = config_.family->expert == Expert::kClampedBiased;
    const GateUpOrder order = interleaved ? GateUpOrder::kInterleaved : GateUpOrder::kGateFirst;
    Linear& up = expert.up;
    Linear& gate = expert.gate.emplace(up);
    std::tie(gate.weights, up.weights) = split_gate_up(up.weights, order);
    if (up.bias.present()) std::tie(gate.bias, up.bias) = split_gate_up(up.bias, order);
  }
  return expert;
}

std::vector<std::string> Block::separate_modules(int expert) const {
  const ModuleNames& names = stacked_ ? kProjectionNames : names_;
  std::vector<std::string> modules;
  for (const std::string_view name : {names.gate, names.up, names.down}) {
    modules.push_back(expert_prefix(prefix_, expert).append(name));
  }
  if (!config_.info.activation.gated()) modules.erase(modules.begin());
  return modules;
}

StoredExpert Block::routed_expert(int expert) const {
  if (!stacked_) return read(expert_prefix(prefix_, expert), names_, config_.info.intermediate, common_);
  LinearSpec spec = common_;
  spec.stack = config_.info.experts;
  spec.expert = expert;
  spec.transposed = transposed_;
  return read(prefix_, names_, config_.info.intermediate, spec);
}

StoredExpert Block::shared_expert() const {
  const bool singular =
      config_.family->shared == SharedExpert::kGated || source_.shards().has_prefix(prefix_ + "shared_expert.");
  const std::string prefix = prefix_ + (singular ? "shared_expert." : "shared_experts.");
  const ModuleNames& names = kSeparateNames[has_any(source_.shards(), prefix, kSeparateNames[1]) ? 1 : 0];
  return read(prefix, names, config_.info.shared_intermediate, common_);
}

}  // namespace moefuse::checkpoint
