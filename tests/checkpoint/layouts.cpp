// Each family and each encoding, as its publisher writes it.
#include <fmt/core.h>

#include <algorithm>

#include "checkpoint/synthetic.hpp"

namespace moefuse::test {
namespace {

const Storage kDeepSeekFp8{.format = Format::kFP8, .scales = ".weight_scale_inv"};
const Storage kModelOpt{.format = Format::kNVFP4,
                        .scales = ".weight_scale",
                        .global_scale = ".weight_scale_2",
                        .input_scale = ".input_scale"};
const Storage kPackedMxfp4{
    .format = Format::kMXFP4, .data = ".weight_packed", .scales = ".weight_scale", .scale_type = DType::kU8};
const Storage kNf3{.format = Format::kNF3, .data = ".weight_packed", .scales = ".weight_scale"};
const Storage kBare{.data = ""};
const Modules kNumbered{"w1", "w3", "w2"};
const Modules kFused{.up = "experts.gate_up_proj", .down = "experts.down_proj"};
const std::string kFp8Settings = R"("quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128])";
const std::string kModelOptSettings =
    R"("quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*shared_expert*"])";

Modules under(const std::string& prefix, const Modules& modules = Layout().experts) {
  return {modules.gate.empty() ? "" : prefix + modules.gate, prefix + modules.up, prefix + modules.down};
}

std::string compressed_tensors(std::string_view weights, std::string_view activations = "null") {
  return fmt::format(R"("quant_method": "compressed-tensors", "ignore": ["re:.*shared_experts.*"], "config_groups":
      {{"group_0": {{"targets": ["Linear"], "weights": {{"type": "float", {}}}, "input_activations": {}}}}})",
                     weights, activations);
}

Layout quantized(Layout layout, const std::string& name, const Storage& storage, std::string_view settings) {
  layout.name += "_" + name;
  layout.storage = {storage};
  if (!settings.empty()) layout.config += fmt::format(R"(, "quantization_config": {{{}}})", settings);
  return layout;
}

Layout stacked(Layout layout, const std::string& name, const Modules& modules = kFused) {
  layout.name += "_" + name;
  layout.experts = modules;
  layout.storage = {kBare};
  layout.stacked = true;
  return layout;
}

void add_softmax_families(std::vector<Layout>& all) {
  const Layout qwen{.name = "qwen3", .config = R"("model_type": "qwen3_moe", "norm_topk_prob": true)"};
  all.push_back(qwen);
  all.push_back(quantized(qwen, "f16", {.format = Format::kF16}, ""));
  all.back().config += R"(, "torch_dtype": "float16")";
  all.push_back(quantized(qwen, "fp8", kDeepSeekFp8, kFp8Settings));
  all.push_back(quantized(qwen, "modelopt", kModelOpt, ""));
  all.back().modelopt_file = R"({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})";
  all.push_back(quantized(
      qwen, "modelopt_fp8",
      {.format = Format::kFP8, .scales = ".weight_scale", .block = BlockShape::per_channel(), .per_tensor = true},
      R"("quant_method": "modelopt", "quant_algo": "FP8")"));
  all.push_back(quantized(qwen, "ct_nvfp4",
                          {.format = Format::kNVFP4,
                           .data = ".weight_packed",
                           .scales = ".weight_scale",
                           .global_scale = ".weight_global_scale",
                           .input_scale = ".input_global_scale",
                           .divisors = true},
                          compressed_tensors(R"("num_bits": 4, "group_size": 16)")));
  all.push_back(quantized(qwen, "ct_mxfp4", kPackedMxfp4, compressed_tensors(R"("num_bits": 4, "group_size": 32)")));
  all.push_back(quantized(qwen, "ct_fp8_block",
                          {.format = Format::kFP8, .scales = ".weight_scale", .scale_type = DType::kBF16},
                          compressed_tensors(R"("num_bits": 8, "strategy": "block", "block_structure": [128, 128])",
                                             R"({"num_bits": 8})")));
  all.push_back(quantized(qwen, "ct_fp8_channel",
                          {.format = Format::kFP8,
                           .scales = ".weight_scale",
                           .block = BlockShape::per_channel(),
                           .scale_type = DType::kF16},
                          compressed_tensors(R"("num_bits": 8, "strategy": "channel")")));
  all.back().options.precision = Precision::kBF16;
  all.push_back(quantized(stacked(qwen, "stacked"), "fp8", {.format = Format::kFP8, .data = "", .scales = "_scale_inv"},
                          kFp8Settings));

  all.push_back({.name = "olmoe", .config = R"("model_type": "olmoe")", .router = {.top_k = 3, .normalize = false}});
  all.push_back({.name = "mixtral",
                 .config = R"("model_type": "mixtral")",
                 .block = "model.layers.1.block_sparse_moe",
                 .experts = kNumbered});
  all.push_back({.name = "granite",
                 .config = R"("model_type": "granitemoe")",
                 .block = "model.layers.1.block_sparse_moe",
                 .router_weight = "router.layer.weight",
                 .experts = {.up = "input_linear", .down = "output_linear"},
                 .stacked = true});
  // With H = 2I, gate and up's shape does not show that it is transposed.
  all.push_back(stacked({.name = "qwen3_vl",
                         .config = R"("model_type": "qwen3_vl_moe_text")",
                         .block = "model.language_model.layers.1.mlp",
                         .transposed = true,
                         .hidden = 256,
                         .intermediate = 128},
                        "square"));
  all.push_back(stacked({.name = "qwen3_5",
                         .config = R"("model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 128)",
                         .block = "model.language_model.layers.1.mlp",
                         .shared = under("shared_expert."),
                         .shared_width = 128,
                         .shared_gate = true,
                         .hidden = 256,
                         .intermediate = 128},
                        "square"));
  all.push_back(stacked({.name = "gemma4",
                         .config = R"("model_type": "gemma4_text", "hidden_activation": "gelu_pytorch_tanh")",
                         .block = "model.language_model.layers.1",
                         .router_weight = "router.proj.weight",
                         .options = {.activation = {.kind = Activation::Kind::kGeGLUTanh}},
                         .routed_only = true},
                        "stacked"));
  all.push_back({.name = "deepseek_v2",
                 .config = R"("model_type": "deepseek_v2", "first_k_dense_replace": 1, "n_shared_experts": 0,
      "topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 1, "routed_scaling_factor": 16.0)",
                 .router = {.top_k = 2, .groups = 3, .normalize = false, .scale = 16}});
}

void add_gpt_oss(std::vector<Layout>& all) {
  const Layout plain = stacked({.name = "gpt_oss",
                                .config = R"("model_type": "gpt_oss", "hidden_act": "silu", "swiglu_limit": 1.5)",
                                .router_weight = "router.weight",
                                .logits_bias = "router.bias",
                                .options = {.activation = {.alpha = 1.702F, .beta = 1, .limit = 1.5F}},
                                .transposed = true,
                                .interleaved = true,
                                .biases = {.up = "experts.gate_up_proj_bias", .down = "experts.down_proj_bias"},
                                .hidden = 160,
                                .intermediate = 160},
                               "stacked");
  all.push_back(plain);

  Storage blocks{
      .format = Format::kMXFP4, .data = "_blocks", .scales = "_scales", .scale_type = DType::kU8, .in_blocks = true};
  Layout packed = quantized(plain, "mxfp4", blocks, R"("quant_method": "mxfp4")");
  packed.transposed = false;
  all.push_back(packed);

  packed.name = "gpt_oss_original";
  packed.config = R"("experts_per_token": 2, "rope_ntk_alpha": 1, "swiglu_limit": 1.5)";
  packed.block = "block.1.mlp";
  packed.router_weight = "gate.weight";
  packed.logits_bias = "gate.bias";
  packed.experts = {.up = "mlp1_weight", .down = "mlp2_weight"};
  packed.biases = {.up = "mlp1_bias", .down = "mlp2_bias"};
  packed.storage[0].data = ".blocks";
  packed.storage[0].scales = ".scales";
  all.push_back(packed);
}

void add_sigmoid_families(std::vector<Layout>& all) {
  const std::string router =
      R"("n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1, "n_shared_experts": 2)";
  const auto family = [&](const std::string& type, const std::string& more = "") {
    return Layout{.name = type,
                  .config = fmt::format(R"("model_type": "{}", {}{})", type, router, more),
                  .choice_bias = "gate.e_score_correction_bias",
                  .router = {.top_k = 2, .scoring = Scoring::kSigmoid, .groups = 3, .top_groups = 2, .scale = 2.5F},
                  .shared = under("shared_experts."),
                  .shared_width = 384};
  };
  all.push_back(family("glm4_moe"));
  all.push_back(quantized(family("deepseek_v32"), "fp8", kDeepSeekFp8, kFp8Settings + R"(, "scale_fmt": "ue8m0")"));
  all.back().shared_storage = kDeepSeekFp8;
  all.back().options.power_of_two_scales = true;
  all.push_back(quantized(family("glm_moe_dsa"), "modelopt", kModelOpt, kModelOptSettings));

  const std::string map = R"("hybrid_bit_map": {"1": [3, 4, 3, 3, 4, 3]})";
  all.push_back(quantized(family("glm_moe_dsa"), "hybrid", kNf3, kModelOptSettings + ", " + map));
  all.back().storage = {kNf3, kModelOpt, kNf3};
  all.push_back(quantized(family("glm_moe_dsa"), "hybrid_mx", kNf3, kModelOptSettings));
  all.back().modelopt_file = fmt::format(R"({{"quantization": {{"kept_format": "mxfp4_e8m0k32", {}}}}})", map);
  all.back().storage = {kNf3, {.format = Format::kMXFP4, .scales = ".weight_scale", .scale_type = DType::kU8}, kNf3};
  all.back().shared_storage = {
      .format = Format::kFP8, .scales = ".weight_scale", .block = {1, 32}, .scale_type = DType::kE8M0};

  Layout kimi = family(
      "kimi_linear",
      R"(, "hidden_act": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.0, "routed_expert_hidden_size": 128)");
  kimi.block = "language_model.model.layers.1.block_sparse_moe";
  kimi.experts = kNumbered;
  kimi.options.activation = {.kind = Activation::Kind::kSiTU, .alpha = 1.5F, .beta = 2};
  kimi.shared_width = 0;
  kimi.routed_only = true;
  all.push_back(quantized(kimi, "latent", kPackedMxfp4, compressed_tensors(R"("num_bits": 4, "group_size": 32)")));

  Layout nemotron = family(
      "nemotron_h",
      R"(, "hybrid_override_pattern": "ME", "mlp_hidden_act": "relu2", "moe_shared_expert_intermediate_size": 384)");
  nemotron.block = "backbone.layers.1.mixer";
  nemotron.experts.gate = nemotron.shared.gate = "";
  nemotron.options.activation.kind = Activation::Kind::kReLU2;
  all.push_back(nemotron);
  all.push_back(stacked(nemotron, "stacked", {.up = "experts.up_proj", .down = "experts.down_proj"}));

  all.push_back(quantized({.name = "minimax",
                           .config = R"("model_type": "minimax_m2")",
                           .block = "model.layers.1.block_sparse_moe",
                           .choice_bias = "e_score_correction_bias",
                           .router = {.top_k = 2, .scoring = Scoring::kSigmoid},
                           .experts = kNumbered},
                          "fp8", kDeepSeekFp8, kFp8Settings));

  const Layout llama = stacked({.name = "llama4",
                                .config = R"("model_type": "llama4_text", "interleave_moe_layer_step": 2)",
                                .block = "language_model.model.layers.1.feed_forward",
                                .router_weight = "router.weight",
                                .router = {.top_k = 1, .scoring = Scoring::kSigmoid, .normalize = false},
                                .options = {.weights_on_input = true},
                                .transposed = true,
                                .shared = under("shared_expert."),
                                .shared_width = 192},
                               "stacked");
  all.push_back(llama);
  all.push_back(
      quantized(llama, "modelopt",
                {.format = Format::kNVFP4, .data = "", .scales = "_weight_scale", .global_scale = "_weight_scale_2"},
                kModelOptSettings));
}

void add_deepseek_v4(std::vector<Layout>& all) {
  const std::string settings = kFp8Settings + R"(, "scale_fmt": "ue8m0")";
  const auto model = [](const std::string& name, int hash_layers) {
    return Layout{.name = name,
                  .config = fmt::format(R"("model_type": "deepseek_v4", "expert_dtype": "fp4", "swiglu_limit": 1.5,
                      "routed_scaling_factor": 1.5, "num_hash_layers": {})",
                                        hash_layers),
                  .block = "layers.1.ffn",
                  .choice_bias = hash_layers > 1 ? "" : "gate.bias",
                  .hashed = hash_layers > 1,
                  .router = {.top_k = 2, .scoring = Scoring::kSqrtSoftplus, .scale = 1.5F},
                  .options = {.activation = {.limit = 1.5F}, .precision = Precision::kFP8, .power_of_two_scales = true},
                  .experts = kNumbered,
                  .shared = under("shared_experts.", kNumbered),
                  .shared_width = 192,
                  .shared_storage = {.format = Format::kFP8, .scales = ".scale", .scale_type = DType::kE8M0}};
  };
  const Storage nibbles{.format = Format::kMXFP4, .scales = ".scale"};
  all.push_back(quantized(model("deepseek_v4", 1), "mxfp4", nibbles, settings));
  all.push_back(quantized(model("deepseek_v4", 2), "hashed", nibbles, settings));
  all.push_back(quantized(model("deepseek_v4", 1), "nvfp4", kModelOpt, settings + R"(, "quant_algo": "MIXED_PRECISION",
      "quantized_layers": {"layers.1.ffn.experts": {"quant_algo": "NVFP4"}})"));
  all.back().options.precision = Precision::kBF16;
}

}  // namespace

const std::vector<Layout>& all_layouts() {
  static const std::vector<Layout> kAll = [] {
    std::vector<Layout> all;
    for (const auto add : {add_softmax_families, add_gpt_oss, add_sigmoid_families, add_deepseek_v4}) add(all);
    return all;
  }();
  return kAll;
}

const Layout& layout_named(std::string_view name) {
  return all_layouts().at(std::ranges::find(all_layouts(), name, &Layout::name) - all_layouts().begin());
}

}  // namespace moefuse::test
