// A whole Mixture-of-Experts layer: router, routed experts and shared expert.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "moefuse/experts.hpp"
#include "moefuse/router.hpp"

namespace moefuse {

struct MoEParts {
  Projection projection;
  Router router;
  std::vector<Bank> banks;
  TensorView shared_gate;     // [1, H], typed like the projection: weights the shared expert by sigmoid(x . gate)
  std::vector<Tensor> owned;  // memory that the views above point into, if the layer is to keep it alive
};

struct Shard {
  int rank = 0;
  int size = 1;
};

struct LoadOptions {
  Device device;
  std::optional<Precision> precision;  // unset: what the model's reference code uses, but bf16 for NVFP4
  bool batch_invariant = false;
  // A sharded layer returns its rank's part of the sum; biases and shared experts count once over all ranks.
  Shard expert_parallel;
  Shard tensor_parallel;
};

class MoE {
 public:
  explicit MoE(MoEParts parts);

  // Loads one layer from a folder of safetensors files with its config.json.
  static MoE from_checkpoint(const std::filesystem::path& folder, int layer, const LoadOptions& options = {});

  [[nodiscard]] const MoEParts& parts() const { return parts_; }
  [[nodiscard]] Device device() const { return parts_.projection.weight.device; }
  [[nodiscard]] int hidden() const { return static_cast<int>(parts_.projection.weight.shape[1]); }
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t tokens) const;

  // `x` and `out` are [T, H], under the rules of Experts::forward. Hash-routed layers need `token_ids` [T].
  void forward(const TensorView& x, const MutableView& out, const ForwardOptions& options = {},
               const TensorView& token_ids = {}) const;

 private:
  MoEParts parts_;
};

}  // namespace moefuse
