#include "convert.hpp"

#include <nanobind/stl/optional.h>

#include <algorithm>
#include <utility>

namespace moefuse::python {
namespace {

// In the order of Activation::Kind.
constexpr std::array<std::string_view, 6> kActivationNames{"swiglu",     "swiglu_step", "geglu",
                                                           "geglu_tanh", "situ",        "relu2"};

Activation activation_of(nb::handle activation) {
  const auto kind = field<std::string_view>(activation, "kind");
  const auto* name = std::ranges::find(kActivationNames, kind);
  if (name == kActivationNames.end()) {
    throw std::invalid_argument(
        fmt::format("activation is \"{}\"; it must be swiglu, swiglu_step, geglu, geglu_tanh, situ or relu2", kind));
  }
  return {.kind = static_cast<Activation::Kind>(name - kActivationNames.begin()),
          .alpha = field<float>(activation, "alpha"),
          .beta = field<float>(activation, "beta"),
          .limit = field<float>(activation, "limit")};
}

// One expert's tensor may leave out the axis of the experts.
TensorView with_rank(const TensorView& view, int rank) {
  return view.present() && view.rank == rank - 1 ? view.batched() : view;
}

}  // namespace

BlockShape block_of(nb::handle block) {
  const auto [rows, cols] = integers<2>(block, "block");
  return {.rows = rows, .cols = cols};
}

std::optional<Precision> precision_of(nb::handle name) {
  if (name.is_none()) return std::nullopt;
  return parse_precision(as<std::string_view>(name, "precision"));
}

Quantized quantized_of(nb::handle weights, std::string_view name) {
  if (!nb::hasattr(weights, "global_scale")) return Quantized::plain(with_rank(view_of(weights, name), 3));
  const auto tensor = [&](const char* member) {
    return optional_view_of(weights.attr(member), fmt::format("{}.{}", name, member));
  };
  const auto [row, col, row_step] = integers<3>(weights.attr("origin"), "origin");
  return {.format = parse_format(field<std::string_view>(weights, "format")),
          .data = tensor("data"),
          .scales = tensor("scales"),
          .global_scale = tensor("global_scale"),
          .block = block_of(weights.attr("block")),
          .scale_layout = field<bool>(weights, "swizzled") ? ScaleLayout::kSwizzled128x4 : ScaleLayout::kPlain,
          .unpacked_codes = field<bool>(weights, "unpacked_codes"),
          .origin = {.row = row, .col = col, .row_step = row_step}};
}

nb::dict fields_of(const Quantized& part, nb::handle whole) {
  nb::dict fields;
  fields["data"] = alias(whole.attr("data"), part.data);
  fields["scales"] = alias(whole.attr("scales"), part.scales);
  fields["global_scale"] = alias(whole.attr("global_scale"), part.global_scale);
  fields["origin"] = nb::make_tuple(part.origin.row, part.origin.col, part.origin.row_step);
  return fields;
}

ExpertWeights expert_weights_of(const nb::dict& weights) {
  const auto tensor = [&](const char* name, int rank) {
    return with_rank(optional_view_of(weights[name], name), rank);
  };
  return {.gate = weights["gate"].is_none() ? std::nullopt : std::optional(quantized_of(weights["gate"], "gate")),
          .up = quantized_of(weights["up"], "up"),
          .down = quantized_of(weights["down"], "down"),
          .gate_bias = tensor("gate_bias", 2),
          .up_bias = tensor("up_bias", 2),
          .down_bias = tensor("down_bias", 2),
          .alpha = tensor("alpha", 1),
          .beta = tensor("beta", 1),
          .limit = tensor("limit", 1),
          .down_input_scale = tensor("down_input_scale", 1)};
}

ExpertsOptions options_of(nb::handle config) {
  return {.activation = activation_of(config.attr("activation")),
          .precision = precision_of(config.attr("precision")),
          .power_of_two_scales = field<bool>(config, "power_of_two_scales"),
          .input_scale = field<float>(config, "input_scale"),
          .weights_on_input = field<bool>(config, "weights_on_input"),
          .batch_invariant = field<bool>(config, "batch_invariant")};
}

ExpertsConfig config_of(nb::handle config) {
  return {.format = parse_format(field<std::string_view>(config, "format")),
          .experts = field<int>(config, "experts"),
          .hidden = field<int>(config, "hidden"),
          .intermediate = field<int>(config, "intermediate"),
          .has_bias = field<bool>(config, "has_bias"),
          .block = block_of(config.attr("block")),
          .block_offset = field<int>(config, "block_offset"),
          .options = options_of(config)};
}

nb::dict shape_fields_of(const ExpertsConfig& config) {
  nb::dict fields;
  fields["format"] = to_string(config.format);
  fields["experts"] = config.experts;
  fields["hidden"] = config.hidden;
  fields["intermediate"] = config.intermediate;
  fields["has_bias"] = config.has_bias;
  fields["block"] = nb::make_tuple(config.block.rows, config.block.cols);
  fields["block_offset"] = config.block_offset;
  fields["precision"] = to_string(config.precision());
  return fields;
}

nb::dict fields_of(const ExpertsConfig& config) {
  const ExpertsOptions& options = config.options;
  nb::dict activation;
  activation["kind"] = kActivationNames.at(static_cast<std::size_t>(options.activation.kind));
  activation["alpha"] = options.activation.alpha;
  activation["beta"] = options.activation.beta;
  activation["limit"] = options.activation.limit;
  nb::dict fields = shape_fields_of(config);
  fields["activation"] = activation;
  fields["power_of_two_scales"] = options.power_of_two_scales;
  fields["input_scale"] = options.input_scale;
  fields["weights_on_input"] = options.weights_on_input;
  fields["batch_invariant"] = options.batch_invariant;
  return fields;
}

RouterConfig router_config_of(nb::handle config) {
  return {.top_k = field<int>(config, "top_k"),
          .scoring = parse_scoring(field<std::string_view>(config, "scoring")),
          .groups = field<int>(config, "groups"),
          .top_groups = field<int>(config, "top_groups"),
          .normalize = field<bool>(config, "normalize"),
          .scale = field<float>(config, "scale")};
}

nb::dict fields_of(const RouterConfig& config) {
  nb::dict fields;
  fields["top_k"] = config.top_k;
  fields["scoring"] = to_string(config.scoring);
  fields["groups"] = config.groups;
  fields["top_groups"] = config.top_groups;
  fields["normalize"] = config.normalize;
  fields["scale"] = config.scale;
  return fields;
}

}  // namespace moefuse::python
