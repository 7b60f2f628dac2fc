#include "checkpoint/quantization.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "moefuse/experts.hpp"

namespace moefuse::checkpoint {
namespace {

bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// The experts that a module's name, glob or regular expression stands for. This reads the words in it instead of
// matching it: matching takes time without bound, and the result only describes the model.
struct Scope {
  int layer = SchemeByLayer::kEveryLayer;
  bool routed = false;
  bool shared = false;
};

Scope scope_of(std::string pattern) {
  if (has(pattern, "mtp") || has(pattern, "vis")) return {};
  std::erase(pattern, '\\');
  pattern.erase(pattern.find_last_not_of(".*$") + 1);

  Scope scope;
  bool whole = pattern == "Linear";
  for (const char* block : {"mlp", "ffn", "block_sparse_moe", "feed_forward", "mixer"}) {
    whole = whole || pattern.ends_with(block);
  }
  constexpr std::string_view kLayers = "layers.";
  if (const std::size_t at = pattern.find(kLayers); at != std::string::npos) {
    const char* end = pattern.data() + pattern.size();
    whole = std::from_chars(pattern.data() + at + kLayers.size(), end, scope.layer).ptr == end || whole;
  }
  scope.shared = whole || (has(pattern, "shared_expert") && !has(pattern, "shared_expert_gate"));
  scope.routed = whole || (has(pattern, "experts") && !scope.shared);
  return scope;
}

BlockShape read_block(const Json& sizes) {
  const std::vector<Json> items = sizes.items();
  if (items.size() != 2) sizes.refuse("[rows, columns]");
  return {.rows = static_cast<int>(items[0].integer(1, kMaxWidth)),
          .cols = static_cast<int>(items[1].integer(1, kMaxWidth))};
}

bool equals(const Json& value, int expected) { return value && value.number() == expected; }

Scheme modelopt_scheme(const Json& algorithm) {
  if (algorithm.is("NVFP4") || algorithm.is("W4A16_NVFP4")) return {.format = Format::kNVFP4};
  if (algorithm.is("FP8") || algorithm.is("FP8_PER_CHANNEL_PER_TOKEN")) {
    return {.format = Format::kFP8, .block = BlockShape::per_channel()};
  }
  return {.unsupported = algorithm};
}

Scheme compressed_tensors_scheme(const Json& weights) {
  if (!weights["type"].is("float")) return {.unsupported = weights};
  const Json strategy = weights["strategy"];
  if (equals(weights["num_bits"], 4)) {
    if (equals(weights["group_size"], 16)) return {.format = Format::kNVFP4};
    if (equals(weights["group_size"], 32)) return {.format = Format::kMXFP4};
  } else if (equals(weights["num_bits"], 8)) {
    if (strategy.is("block")) return {.format = Format::kFP8, .block = read_block(weights["block_structure"])};
    if (strategy.is("channel") || strategy.is("tensor")) {
      return {.format = Format::kFP8, .block = BlockShape::per_channel()};
    }
  }
  return {.unsupported = weights};
}

class Reader {
 public:
  Reader(const fs::path& folder, const Json& config, const Json& model) : model_(model) {
    settings_ = config["quantization_config"].empty() ? model["quantization_config"] : config["quantization_config"];
    if (is_taken(folder / kModelOptFile)) {
      const Json file = Json::read(folder / kModelOptFile);
      modelopt_ = file["quantization"] ? file["quantization"] : file;
    }
    const auto is_f16 = [](const Json& part) { return part.first_of({"dtype", "torch_dtype"}).is("float16"); };
    plain_.format = is_f16(model) || is_f16(config) ? Format::kF16 : Format::kBF16;
  }

  Quantization read(int experts) && {
    apply("Linear", plain_);
    const Json method = settings_["quant_method"];
    if (method.is("fp8")) {
      read_fp8();
    } else if (method.is("mxfp4")) {
      result_.method = method.text();
      result_.routed.set(SchemeByLayer::kEveryLayer, {.format = Format::kMXFP4});
    } else if (method.is("compressed-tensors")) {
      read_compressed_tensors();
    } else if (method ? !method.is("modelopt") && !method.is("modelopt_fp4")
                      : !settings_.empty() && !settings_["quant_algo"]) {
      method.refuse("fp8, mxfp4, modelopt or compressed-tensors");
    } else if (method && !setting("quant_algo")) {
      setting("quant_algo").refuse("NVFP4, W4A16_NVFP4, FP8 or MIXED_PRECISION");
    }
    // NVIDIA's conversions of an FP8 model keep its quant_method, and add ModelOpt's settings.
    if (setting("quant_algo")) read_modelopt();
    if (setting("hybrid_bit_map")) read_hybrid(experts);
    return std::move(result_);
  }

 private:
  [[nodiscard]] Json setting(std::string_view key) const {
    return !settings_[key] && modelopt_ ? modelopt_[key] : settings_[key];
  }

  void apply(std::string_view modules, const Scheme& scheme) {
    const Scope scope = scope_of(std::string(modules));
    if (scope.routed) result_.routed.set(scope.layer, scheme);
    if (scope.shared) result_.shared.set(scope.layer, scheme);
  }

  void exclude(const Json& patterns) {
    for (const Json& pattern : patterns.items()) apply(pattern.text(), plain_);
  }

  void read_fp8() {
    result_.method = "fp8";
    if (const Json type = settings_["fmt"]; type && !has(type.text(), "e4m3")) type.refuse("e4m3");
    const Json block = settings_["weight_block_size"];
    result_.fp8_block = block ? read_block(block) : BlockShape::per_channel();
    result_.power_of_two_scales = settings_["scale_fmt"].is("ue8m0");
    apply("Linear", {.format = Format::kFP8, .block = result_.fp8_block});
    if (model_["expert_dtype"].is("fp4")) result_.routed.set(SchemeByLayer::kEveryLayer, {.format = Format::kMXFP4});
    exclude(settings_.first_of({"modules_to_not_convert", "ignored_layers"}));
  }

  void read_modelopt() {
    const Json algorithm = setting("quant_algo");
    const bool was_fp8 = result_.method == "fp8";
    result_.method = "modelopt";
    if (algorithm.is("MIXED_PRECISION")) {
      for (const Json& modules : setting("quantized_layers").members()) {
        apply(modules.key(), modelopt_scheme(modules["quant_algo"]));
      }
      return;
    }
    const Scheme scheme = modelopt_scheme(algorithm);
    if (scheme.unsupported) algorithm.refuse("NVFP4, W4A16_NVFP4, FP8, FP8_PER_CHANNEL_PER_TOKEN or MIXED_PRECISION");
    if (const Json group = setting("group_size"); group && scheme.format == Format::kNVFP4 && !equals(group, 16)) {
      group.refuse("16");
    }
    apply(was_fp8 ? "experts" : "Linear", scheme);
    if (!was_fp8) exclude(setting("ignore") ? setting("ignore") : setting("exclude_modules"));
  }

  void read_compressed_tensors() {
    result_.method = "compressed-tensors";
    // Either one changes what the stored weights mean.
    for (const char* key : {"transform_config", "sparsity_config"}) {
      const Json extra = settings_[key];
      if (!extra.empty() && !extra["format"].is("dense")) extra.refuse("none: rotated or sparse weights cannot be run");
    }
    // A module's name wins over its class, whichever group comes first.
    for (const bool by_class : {true, false}) {
      for (const Json& group : settings_["config_groups"].members()) read_group(group, by_class);
    }
    exclude(settings_["ignore"]);
  }

  void read_group(const Json& group, bool by_class) {
    if (!group["weights"]) return;
    const Scheme scheme = compressed_tensors_scheme(group["weights"]);
    for (const Json& target : group["targets"].items()) {
      const Scope scope = scope_of(target.text());
      if (target.is("Linear") != by_class || !(scope.routed || scope.shared)) continue;
      apply(target.text(), scheme);
      if (scheme.format != Format::kFP8) continue;
      result_.fp8_activations = static_cast<bool>(group["input_activations"]);
      if (scheme.block != BlockShape::per_channel()) result_.fp8_block = scheme.block;
    }
  }

  void read_hybrid(int experts) {
    if (const Json codec = setting("demoted_format"); codec && !codec.is("nf3") && !codec.is("nf3_2p1")) {
      codec.refuse("nf3_2p1, the only 3-bit format that can be run");
    }
    const Json kept = setting("kept_format");
    if (kept && !kept.is("nvfp4") && !kept.is("mxfp4_e8m0k32")) kept.refuse("nvfp4 or mxfp4_e8m0k32");
    const Format kept_format = kept.is("mxfp4_e8m0k32") ? Format::kMXFP4 : Format::kNVFP4;

    for (const Json& row : setting("hybrid_bit_map").members()) {
      const std::string_view key = row.key();
      int layer = 0;
      const auto [stop, error] = std::from_chars(key.data(), key.data() + key.size(), layer);
      if (error != std::errc() || stop != key.data() + key.size()) row.refuse("a layer's index as its key");
      std::vector<Format> formats;
      for (const Json& bits : row.items()) formats.push_back(bits.integer(3, 4) == 3 ? Format::kNF3 : kept_format);
      if (std::ssize(formats) != experts) row.refuse(fmt::format("a 3 or a 4 for each of the {} experts", experts));
      result_.tiers[layer] = std::move(formats);
    }
  }

  Json model_;
  Json settings_;  // quantization_config
  Json modelopt_;  // ModelOpt's own file, which may hold some settings or all
  Scheme plain_;
  Quantization result_;
};

}  // namespace

void SchemeByLayer::set(int layer, const Scheme& scheme) {
  if (layer == kEveryLayer) {
    usual_ = scheme;
    exceptions_.clear();
  } else {
    exceptions_[layer] = scheme;
  }
}

const Scheme& SchemeByLayer::at(int layer) const {
  const auto found = exceptions_.find(layer);
  return found == exceptions_.end() ? usual_ : found->second;
}

Quantization read_quantization(const fs::path& folder, const Json& config, const Json& model, int experts) {
  return Reader(folder, config, model).read(experts);
}

}  // namespace moefuse::checkpoint
