// The model families, and the few ways in which their MoE layers differ.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace moefuse::checkpoint {

enum class Routing : std::uint8_t {
  kSoftmax,            // normalized if norm_topk_prob says so
  kSoftmaxNormalized,  // whatever it says
  kSoftmaxGrouped,     // scaled, never normalized
  kSigmoid,            // with a bias for the choice
  kSigmoidGrouped,     // the same, within groups and scaled
  kSqrtSoftplus,       // with a bias for the choice, scaled
  kSigmoidOnInput,     // weights an expert's input
};

enum class SharedExpert : std::uint8_t {
  kNone,
  kOne,       // as wide as a routed one
  kCounted,   // n_shared_experts times as wide
  kOwnWidth,  // moe_shared_expert_intermediate_size
  kGated,     // shared_expert_intermediate_size, weighted by a sigmoid
};

// Which layers have experts.
enum class Layers : std::uint8_t {
  kAll,
  kAfterDense,   // first_k_dense_replace, or mlp_layer_types
  kAfterHashed,  // all; the first num_hash_layers route by token id
  kSparseStep,   // decoder_sparse_step and mlp_only_layers
  kInterleaved,  // interleave_moe_layer_step, or moe_layers
  kPattern,      // hybrid_override_pattern, or layers_block_type
};

enum class Expert : std::uint8_t {
  kGated,          // the config names the activation
  kClampedFp8,     // DeepSeek-V4: clamped SwiGLU; quantized weights take FP8 activations with power-of-two scales
  kClampedBiased,  // gpt-oss: its own SwiGLU; biases on experts and logits; gate and up rows interleaved
  kUngated,
};

struct Family {
  std::string_view model_types;  // separated by spaces
  Routing routing = Routing::kSoftmaxNormalized;
  SharedExpert shared = SharedExpert::kNone;
  Layers layers = Layers::kAll;
  Expert expert = Expert::kGated;
  // What follows "layers.<index>" in published files. transformers may save it as ".mlp".
  std::string_view block = ".mlp";
  std::string_view routed_only;
};

// Null for an unknown one.
const Family* find_family(std::string_view model_type);
std::string known_model_types();

}  // namespace moefuse::checkpoint
