// One layer's MoE block in a checkpoint: where its modules are, under whichever of the published names.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.hpp"
#include "checkpoint/linear.hpp"

namespace moefuse::checkpoint {

struct StoredExpert {
  std::optional<Linear> gate;
  Linear up;
  Linear down;

  // Gate, if there is one, up and down.
  [[nodiscard]] std::vector<const Linear*> linears() const;
};

struct ModuleNames {
  std::string_view gate;  // empty where `up` is fused with it
  std::string_view up;
  std::string_view down;
};

inline constexpr ModuleNames kProjectionNames{"gate_proj", "up_proj", "down_proj"};
inline constexpr ModuleNames kFusedNames{.up = "experts.gate_up_proj", .down = "experts.down_proj"};

// Such as "model.layers.3.mlp". Needs the tensors' names, but no shard.
std::string find_block(const Shards& shards, const Family& family, int layer);

class Block {
 public:
  // `calibrated`: whether to read NVFP4's input scales.
  Block(TensorSource& source, const Config& config, int layer, bool calibrated = false);

  // The block's name and a dot.
  [[nodiscard]] const std::string& prefix() const { return prefix_; }
  [[nodiscard]] bool stacked() const { return stacked_; }
  // The full names of an expert's modules, in the order of linears(). Stacked experts get the usual ones.
  [[nodiscard]] std::vector<std::string> separate_modules(int expert) const;

  [[nodiscard]] StoredExpert routed_expert(int expert) const;
  [[nodiscard]] StoredExpert shared_expert() const;

 private:
  void find_experts();
  [[nodiscard]] bool is_transposed() const;
  [[nodiscard]] StoredExpert read(const std::string& prefix, const ModuleNames& names, int width,
                                  LinearSpec spec) const;

  TensorSource& source_;
  const Config& config_;
  LinearSpec common_;
  std::string prefix_;
  ModuleNames names_ = kProjectionNames;
  bool stacked_ = false;
  bool transposed_ = false;
};

}  // namespace moefuse::checkpoint
