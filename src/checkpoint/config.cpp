#include "checkpoint/config.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <vector>

namespace moefuse::checkpoint {
namespace {

int integer(const Json& value, int min, int max) { return static_cast<int>(value.integer(min, max)); }

int integer_or(const Json& value, int fallback, int min, int max) {
  return value ? integer(value, min, max) : fallback;
}

float positive(const Json& value) {
  const double number = value.number();
  if (!(number >= std::numeric_limits<float>::min() && number <= std::numeric_limits<float>::max())) {
    value.refuse("a finite number above 0");
  }
  return static_cast<float>(number);
}

// In DeepSeek's code a limit of 0 is none.
float read_limit(const Json& value) { return value.is("Infinity") || value.number() == 0 ? kNoLimit : positive(value); }

Activation read_activation(const Json& model, Expert expert) {
  using enum Activation::Kind;
  const Json limit = model["swiglu_limit"];
  // gpt-oss's config says "silu", which it is not.
  if (expert == Expert::kClampedBiased) return {.alpha = 1.702F, .beta = 1, .limit = limit ? read_limit(limit) : 7};

  const Json name = model.first_of({"mlp_hidden_act", "hidden_activation", "hidden_act"});
  if (expert == Expert::kUngated) {
    if (name && !name.is("relu2")) name.refuse("relu2");
    return {.kind = kReLU2};
  }
  if (!name || name.is("silu") || name.is("swish")) {
    return {.limit = expert == Expert::kClampedFp8 ? read_limit(limit) : kNoLimit};
  }
  if (expert == Expert::kClampedFp8) name.refuse("silu");
  if (name.is("gelu")) return {.kind = kGeGLU};
  if (name.is("gelu_pytorch_tanh") || name.is("gelu_new")) return {.kind = kGeGLUTanh};
  if (!name.is("situ")) name.refuse("silu, gelu, gelu_pytorch_tanh or situ");
  const Json beta = model["activation_situ_linear_beta"];
  return {.kind = kSiTU, .alpha = positive(model["activation_situ_beta"]), .beta = beta ? positive(beta) : 0};
}

void read_groups(const Json& model, int experts, RouterConfig& router) {
  const Json groups = model.first_of({"n_group", "num_expert_group"});
  router.groups = integer(groups, 1, experts);
  if (experts % router.groups != 0) groups.refuse(fmt::format("a divisor of the {} experts", experts));
  if (router.groups == 1) return;
  const int group_size = experts / router.groups;
  router.top_groups = integer(model["topk_group"], (router.top_k + group_size - 1) / group_size, router.groups);
}

// A setting that the family's code reads, and whose other values we do not implement.
void expect(const Json& setting, std::string_view value) {
  if (setting && !setting.is(value)) setting.refuse(value);
}

RouterConfig read_router(const Json& model, Routing routing, int experts) {
  const Json top_k =
      model.first_of({"num_experts_per_tok", "num_experts_per_token", "top_k_experts", "experts_per_token"});
  RouterConfig router{.top_k = integer(top_k, 1, std::min(experts, kMaxTopK))};
  const Json normalize = model.first_of({"norm_topk_prob", "moe_renormalize"});
  const Json scoring = model.first_of({"scoring_func", "moe_router_activation_func"});
  switch (routing) {
    case Routing::kSoftmaxNormalized: return router;
    case Routing::kSoftmax:
      router.normalize = normalize ? normalize.boolean() : model["model_type"].is("qwen3_next");
      return router;
    case Routing::kSigmoidOnInput: router.normalize = false; [[fallthrough]];
    case Routing::kSigmoid:
      expect(scoring, "sigmoid");
      router.scoring = Scoring::kSigmoid;
      return router;
    case Routing::kSoftmaxGrouped:
      expect(scoring, "softmax");
      if (normalize && normalize.boolean()) normalize.refuse("false");
      router.normalize = false;
      if (const Json method = model["topk_method"]; method && !method.is("greedy")) {
        expect(method, "group_limited_greedy");
        read_groups(model, experts, router);
      }
      break;
    case Routing::kSigmoidGrouped:
      expect(scoring, "sigmoid");
      expect(model["topk_method"], "noaux_tc");
      router.scoring = Scoring::kSigmoid;
      router.normalize = !normalize || normalize.boolean();
      read_groups(model, experts, router);
      break;
    case Routing::kSqrtSoftplus:
      expect(scoring, "sqrtsoftplus");
      router.scoring = Scoring::kSqrtSoftplus;
      break;
  }
  router.scale = positive(model["routed_scaling_factor"]);
  return router;
}

int read_shared_width(const Json& model, SharedExpert shared, int intermediate) {
  switch (shared) {
    case SharedExpert::kNone: break;
    case SharedExpert::kOne: return intermediate;
    case SharedExpert::kCounted:
      return intermediate *
             integer(model.first_of({"n_shared_experts", "num_shared_experts"}), 0, kMaxWidth / intermediate);
    case SharedExpert::kOwnWidth: return integer(model["moe_shared_expert_intermediate_size"], 0, kMaxWidth);
    case SharedExpert::kGated: return integer(model["shared_expert_intermediate_size"], 0, kMaxWidth);
  }
  return 0;
}

enum class LayerKind : std::uint8_t { kDense, kMoE, kHashed };
using LayerKinds = std::vector<LayerKind>;

LayerKinds listed_kinds(const Json& list) {
  LayerKinds kinds;
  for (const Json& name : list.items()) {
    const bool moe = name.text() == "sparse" || name.is("moe");
    kinds.push_back(name.is("hash_moe") ? LayerKind::kHashed : moe ? LayerKind::kMoE : LayerKind::kDense);
  }
  return kinds;
}

LayerKinds pattern_kinds(const Json& model) {
  const Json pattern = model.first_of({"layers_block_type", "hybrid_override_pattern"});
  LayerKinds kinds;
  if (model["layers_block_type"]) {
    kinds = listed_kinds(pattern);
  } else {
    for (const char kind : pattern.text()) kinds.push_back(kind == 'E' ? LayerKind::kMoE : LayerKind::kDense);
  }
  if (kinds.size() > kMaxLayers) pattern.refuse(fmt::format("at most {} layers", kMaxLayers));
  return kinds;
}

void mark_listed(const Json& indices, LayerKind kind, LayerKinds& kinds) {
  for (const Json& index : indices.items()) {
    if (const int layer = integer(index, 0, kMaxLayers); layer < std::ssize(kinds)) kinds[layer] = kind;
  }
}

LayerKinds read_layer_kinds(const Json& model, Layers layers) {
  if (layers == Layers::kPattern) return pattern_kinds(model);
  const int count = integer(model["num_hidden_layers"], 1, kMaxLayers);
  if (const Json list = model["mlp_layer_types"]) {
    LayerKinds kinds = listed_kinds(list);
    if (std::ssize(kinds) < count) list.refuse(fmt::format("an item for each of the {} layers", count));
    kinds.resize(count);
    return kinds;
  }

  LayerKinds kinds(count, LayerKind::kDense);
  const auto mark = [&](LayerKind kind, int first, int step) {
    for (int layer = first; layer < count; layer += step) kinds[layer] = kind;
  };
  const auto step_of = [&](std::string_view key) { return integer_or(model[key], 1, 1, kMaxLayers); };
  if (layers == Layers::kAfterDense) {
    const int step = step_of("moe_layer_freq");
    mark(LayerKind::kMoE, (integer(model["first_k_dense_replace"], 0, kMaxLayers) + step - 1) / step * step, step);
  } else if (layers == Layers::kAfterHashed) {
    mark(LayerKind::kHashed, 0, 1);
    mark(LayerKind::kMoE, integer(model["num_hash_layers"], 0, kMaxLayers), 1);
  } else if (layers == Layers::kInterleaved && model["moe_layers"]) {
    mark_listed(model["moe_layers"], LayerKind::kMoE, kinds);
  } else if (layers == Layers::kAll) {
    mark(LayerKind::kMoE, 0, 1);
  } else {
    const int step = step_of(layers == Layers::kInterleaved ? "interleave_moe_layer_step" : "decoder_sparse_step");
    mark(LayerKind::kMoE, step - 1, step);
    mark_listed(model["mlp_only_layers"], LayerKind::kDense, kinds);
  }
  return kinds;
}

void read_sizes(const Json& model, const Family& family, ModelInfo& info) {
  const Json latent = model.first_of({"routed_expert_hidden_size", "moe_latent_size"});
  info.hidden = integer(latent ? latent : model["hidden_size"], 1, kMaxWidth);
  info.routed_only = latent ? "its routed experts work between two further projections" : family.routed_only;
  info.intermediate = integer(model.first_of({"moe_intermediate_size", "intermediate_size"}), 1, kMaxWidth);
  info.experts = integer(model.first_of({"n_routed_experts", "num_experts", "num_local_experts"}), 1, kMaxExperts);
  info.shared_intermediate = read_shared_width(model, family.shared, info.intermediate);
}

BankInfo describe_bank(const Config& config, const Scheme& scheme, int experts, bool shared) {
  const ModelInfo& info = config.info;
  const int width = shared ? info.shared_intermediate : info.intermediate;
  const double weights = (info.activation.gated() ? 3.0 : 2.0) * experts * info.hidden * width;
  return {.config = {.format = scheme.format,
                     .experts = experts,
                     .hidden = info.hidden,
                     .intermediate = width,
                     .has_bias = config.has_biases(),
                     .block = scheme.block,
                     .options = config.options_for(scheme.format, shared)},
          .shared = shared,
          .bytes = static_cast<std::uint64_t>(weights * bits_per_weight(scheme.format) / 8)};
}

void describe_banks(const Config& config, LayerInfo& layer) {
  const Quantization& quantization = config.quantization;
  if (const auto tiers = quantization.tiers.find(layer.index); tiers != quantization.tiers.end()) {
    for (const Format format : {Format::kNVFP4, Format::kMXFP4, Format::kNF3}) {
      const auto count = static_cast<int>(std::count(tiers->second.begin(), tiers->second.end(), format));
      if (count > 0) layer.banks.push_back(describe_bank(config, {.format = format}, count, false));
    }
  } else {
    layer.banks.push_back(describe_bank(config, quantization.routed.at(layer.index), config.info.experts, false));
  }
  if (config.info.shared_intermediate > 0 && config.info.routed_only.empty()) {
    layer.banks.push_back(describe_bank(config, quantization.shared.at(layer.index), 1, true));
  }
  for (const BankInfo& bank : layer.banks) layer.bytes += bank.bytes;
}

std::string find_unsupported(const Config& config) {
  for (const LayerInfo& layer : config.info.layers) {
    const Json& setting = config.quantization.routed.at(layer.index).unsupported;
    if (!setting) continue;
    const std::string complaint = setting.complaint("FP8, NVFP4 or MXFP4 weights");
    const bool integers = config.quantization.method == "compressed-tensors" && setting["type"].is("int");
    return integers ? fmt::format("{}, not int{}", complaint, setting["num_bits"].integer(1, 64)) : complaint;
  }
  return {};
}

void describe_layers(const Json& model, Config& config) {
  const Family& family = *config.family;
  ModelInfo& info = config.info;
  const RouterConfig router = read_router(model, family.routing, info.experts);
  const bool biased = router.scoring != Scoring::kSoftmax && family.routing != Routing::kSigmoidOnInput;
  for (const LayerKind kind : read_layer_kinds(model, family.layers)) {
    const int index = info.total_layers++;
    if (kind == LayerKind::kDense) continue;
    info.layers.push_back({.index = index,
                           .router = router,
                           .router_bias = biased && kind != LayerKind::kHashed,
                           .hash_routed = kind == LayerKind::kHashed,
                           .shared_gate = family.shared == SharedExpert::kGated && info.shared_intermediate > 0});
  }
  info.unsupported = find_unsupported(config);
  if (!info.unsupported.empty()) return;
  for (LayerInfo& layer : info.layers) describe_banks(config, layer);
}

// The config beside OpenAI's own layout of gpt-oss has no model_type and no word of MXFP4, but keys of its own.
bool is_original_gpt_oss(const Json& model) {
  return !model["model_type"] && model["experts_per_token"] && model["rope_ntk_alpha"];
}

}  // namespace

Config Config::read(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored)) {
    fail(folder, fmt::format("{}; expected a checkpoint's folder, with a {}",
                             is_taken(folder) ? "is not a folder" : "does not exist", kConfigFile));
  }
  const Json top = Json::read(folder / kConfigFile);
  const Json model = top["text_config"] ? top["text_config"] : top;
  const bool original_gpt_oss = is_original_gpt_oss(model);
  const std::string model_type = original_gpt_oss ? "gpt_oss" : model["model_type"].text();

  Config config{.family = find_family(model_type)};
  if (config.family == nullptr) model["model_type"].refuse("a known family: " + known_model_types());
  config.info.family = top["model_type"] ? top["model_type"].text() : model_type;
  read_sizes(model, *config.family, config.info);
  config.info.activation = read_activation(model, config.family->expert);
  config.quantization = read_quantization(folder, top, model, config.info.experts);
  if (original_gpt_oss) {
    config.quantization.method = "mxfp4";
    config.quantization.routed.set(SchemeByLayer::kEveryLayer, {.format = Format::kMXFP4});
  }
  config.info.quantization = config.quantization.method;
  describe_layers(model, config);
  return config;
}

ExpertsOptions Config::options_for(Format format, bool shared, std::optional<Precision> wanted) const {
  const bool always_fp8 = family->expert == Expert::kClampedFp8;
  Precision precision = default_precision(format);
  if (format == Format::kFP8 && !quantization.fp8_activations) precision = Precision::kBF16;
  if (format == Format::kMXFP4 && always_fp8) precision = Precision::kFP8;
  precision = wanted.value_or(precision);
  return {.activation = info.activation,
          .precision = precision,
          .power_of_two_scales = precision == Precision::kFP8 && (always_fp8 || quantization.power_of_two_scales),
          .weights_on_input = !shared && family->routing == Routing::kSigmoidOnInput};
}

}  // namespace moefuse::checkpoint
