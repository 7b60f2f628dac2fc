#include <fmt/core.h>

#include <algorithm>

#include "cli/commands.hpp"
#include "cli/json.hpp"
#include "cli/text.hpp"

namespace moefuse::cli {
namespace {

std::string field(std::string_view name, std::string_view value) { return fmt::format("  {:<13}{}", name, value); }

std::string describe(const Activation& activation) {
  const Activation plain;
  std::string text(activation_name(activation.kind));
  if (activation.alpha != plain.alpha) text += fmt::format(", alpha {}", activation.alpha);
  if (activation.beta != plain.beta) text += fmt::format(", beta {}", activation.beta);
  if (activation.limit != plain.limit) text += fmt::format(", limit {}", activation.limit);
  return text;
}

std::string describe_router(const LayerInfo& layer) {
  const RouterConfig& router = layer.router;
  std::string text = fmt::format("top {}, {}", router.top_k, to_string(router.scoring));
  if (layer.hash_routed) text += ", chosen by token id";
  if (layer.router_bias) text += ", biased";
  if (router.groups > 1) text += fmt::format(", {} of {} groups", router.top_groups, router.groups);
  if (router.normalize) text += ", normalized";
  if (router.scale != 1) text += fmt::format(", times {}", router.scale);
  return text;
}

std::string describe(const BankInfo& bank) {
  const ExpertsConfig& config = bank.config;
  return fmt::format("{} of width {}{}, {} weights, {} activations, {}", config.experts, config.intermediate,
                     config.has_bias ? " with biases" : "", to_string(config.format), to_string(config.precision()),
                     format_bytes(bank.bytes));
}

std::string describe(const LayerInfo& layer) {
  std::string text = field("router", describe_router(layer));
  for (const BankInfo& bank : layer.banks) {
    const bool gated = bank.shared && layer.shared_gate;
    text += "\n" + field(bank.shared ? "shared" : "experts", describe(bank) + (gated ? ", sigmoid gate" : ""));
  }
  return text;
}

// "0-2, 5" for sorted indices.
std::string format_ranges(const std::vector<int>& indices) {
  std::vector<std::pair<int, int>> runs;
  for (const int index : indices) {
    if (runs.empty() || runs.back().second + 1 != index) runs.emplace_back(index, index);
    runs.back().second = index;
  }
  return join(runs, ", ", [](const auto& run) {
    return run.first == run.second ? std::to_string(run.first) : fmt::format("{}-{}", run.first, run.second);
  });
}

// Layers that read alike are printed once.
void print_layers(const std::vector<LayerInfo>& layers) {
  struct Kind {
    std::string description;
    std::vector<int> indices;
  };
  std::vector<Kind> kinds;
  for (const LayerInfo& layer : layers) {
    const std::string description = describe(layer);
    auto kind = std::ranges::find(kinds, description, &Kind::description);
    if (kind == kinds.end()) kind = kinds.insert(kind, {.description = description});
    kind->indices.push_back(layer.index);
  }
  for (const Kind& kind : kinds) {
    print_line(fmt::format("\nlayer{} {}\n{}", kind.indices.size() > 1 ? "s" : "", format_ranges(kind.indices),
                           kind.description));
  }
}

}  // namespace

void inspect(const InspectOptions& options) {
  const Checkpoint checkpoint(options.checkpoint);
  const ModelInfo& info = checkpoint.info();
  if (options.json) {
    print_line(json_text(info));
    return;
  }
  std::uint64_t bytes = 0;
  for (const LayerInfo& layer : info.layers) bytes += layer.bytes;
  print_line(info.family);
  print_line(field("quantization", info.quantization));
  print_line(field("MoE layers", fmt::format("{} of {}", info.layers.size(), info.total_layers)));
  print_line(field("hidden size", std::to_string(info.hidden)));
  print_line(field("activation", describe(info.activation)));
  print_line(info.unsupported.empty() ? field("memory", format_bytes(bytes) + " of experts")
                                      : field("unsupported", info.unsupported));
  if (!info.routed_only.empty()) print_line(field("experts only", info.routed_only));
  print_layers(info.layers);
}

}  // namespace moefuse::cli
