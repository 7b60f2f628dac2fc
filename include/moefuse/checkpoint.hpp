// Reading and writing checkpoints: folders of safetensors files with a config.json.
// A file that cannot be read or written is a CheckpointError, which names the file and the tensor.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moefuse/moe.hpp"

namespace moefuse {

// One safetensors file, memory-mapped. Copies share the mapping, and views last as long as any copy.
class Safetensors {
 public:
  explicit Safetensors(const std::filesystem::path& path);

  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool contains(std::string_view name) const;
  [[nodiscard]] TensorView tensor(std::string_view name) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

struct NamedTensor {
  std::string name;
  TensorView view;  // on any device, with any strides
};

// Writes the file whole or not at all, over any file of that name.
void write_safetensors(const std::filesystem::path& path, std::span<const NamedTensor> tensors);

// A run of experts that share a format and a width.
struct BankInfo {
  ExpertsConfig config;  // its options hold the activation and the precision of the model's reference code
  bool shared = false;
  std::uint64_t bytes = 0;  // of weights and scales, worked out from the config
};

struct LayerInfo {
  int index = 0;
  RouterConfig router;
  bool router_bias = false;     // a bias steers the choice of experts
  bool hash_routed = false;     // a table of token ids fixes the choice
  bool shared_gate = false;     // sigmoid(x . gate) weights the shared expert
  std::vector<BankInfo> banks;  // routed ones first
  std::uint64_t bytes = 0;      // of all its banks
};

// What the configuration files say; no weights are read.
struct ModelInfo {
  std::string family;        // the config's model_type
  std::string quantization;  // "none", "fp8", "modelopt", "compressed-tensors", ...
  int total_layers = 0;      // dense ones included
  int hidden = 0;            // the width that routed experts read and write
  int intermediate = 0;
  int experts = 0;
  int shared_intermediate = 0;  // 0: no shared expert
  Activation activation;
  std::vector<LayerInfo> layers;  // the MoE layers
  // Why the layers cannot run as a whole MoE, or empty if they can. Their routed experts load either way.
  std::string routed_only;
  // Why no layer can be loaded, as with integer weights, or empty. The layers then list no banks.
  std::string unsupported;
};

struct BankWeights {
  ExpertsConfig config;
  std::vector<ExpertWeights> experts;  // one expert each, so [1, N, K]
  std::vector<int> ids;                // the router's id of each; empty for a shared expert
  bool shared = false;
};

// A layer, or one rank's part of it, as host views in the checkpoint's layout.
struct LayerWeights {
  Projection projection;  // the bias is F32
  RouterConfig router;
  RouterTables tables;
  TensorView shared_gate;
  std::vector<BankWeights> banks;     // routed ones first
  std::shared_ptr<const void> owner;  // keeps all the views valid
};

// Routed experts, packed and ready for forward(banks, ...).
struct RoutedBanks {
  std::vector<Bank> banks;
  std::vector<Tensor> owned;  // memory that the banks point into
};

// A quantized linear layer other than a routed expert's, for a host that runs the rest of the model.
struct QuantizedLinear {
  std::string module;
  Quantized weights;                  // [1, N, K] on the host
  std::vector<std::string> tensors;   // all that the module has but its bias
  std::shared_ptr<const void> owner;  // keeps the views valid
};

using Allocate = decltype(QuantizeOptions::allocate);

// Opening one reads the configuration alone. Shards are mapped when needed, so only those must be present.
// Calls are thread-safe.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder);

  [[nodiscard]] const ModelInfo& info() const;
  // Refuses an index that is not one of the model's MoE layers.
  [[nodiscard]] const LayerInfo& layer(int index) const;

  // The shards that hold a layer, or this rank's experts of it, relative to the folder. They need not be present:
  // the index says which they are, and without an index it is the folder's own files or "model.safetensors".
  [[nodiscard]] std::vector<std::string> files(int layer, Shard expert_parallel = {}) const;

  // Those of the whole model.
  [[nodiscard]] std::vector<std::string> files() const;

  // Needs every shard.
  [[nodiscard]] std::vector<QuantizedLinear> quantized_linears() const;

  // The name of the layer's MoE block, such as "model.layers.3.mlp".
  [[nodiscard]] std::string block_name(int layer) const;

  // `options.device` is ignored. A routed_only model gives its routed banks and nothing else.
  [[nodiscard]] LayerWeights weights(int layer, const LoadOptions& options = {}) const;

  // Neither result depends on the files. All its memory comes from `allocate`, called on this thread, if that is given.
  [[nodiscard]] MoE load(int layer, const LoadOptions& options = {}, const Allocate& allocate = {}) const;
  [[nodiscard]] RoutedBanks load_routed(int layer, const LoadOptions& options = {},
                                        const Allocate& allocate = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

struct QuantizeProgress {
  std::string file;              // the shard being written
  std::uint64_t bytes_done = 0;  // of the input's tensors
  std::uint64_t bytes_total = 0;
};

struct LayerError {
  int layer = 0;
  double relative_error = 0;  // L2, over all the layer's quantized weights
};

struct QuantizeCheckpointOptions {
  Device device;
  // Called often. An exception from either callback stops the job, removes what it wrote and reaches the caller.
  std::function<void(const QuantizeProgress&)> on_progress;
  std::function<void(const LayerError&)> on_layer;
};

struct QuantizeReport {
  std::vector<LayerError> layers;
  std::uint64_t input_bytes = 0;
  std::uint64_t output_bytes = 0;
};

// Copies a checkpoint with its routed experts converted from floats to fp8, nvfp4, mxfp4 or nf3.
// `output` must not exist, and appears only once it is complete.
QuantizeReport quantize_checkpoint(const std::filesystem::path& input, const std::filesystem::path& output,
                                   Format format, const QuantizeCheckpointOptions& options = {});

}  // namespace moefuse
