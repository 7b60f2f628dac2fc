// A layer to run: packed for a device, beside the weights that the oracle reads.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/shapes.hpp"
#include "moefuse/checkpoint.hpp"

namespace moefuse::cli {

// Which of the library's calls runs it.
enum class Entry : std::uint8_t { kExperts, kGrouped, kMoE };

struct Subject {
  std::string name;
  Entry entry = Entry::kExperts;
  int experts = 0;  // that the router chooses among
  LayerWeights weights;
  RoutedBanks routed;      // unless the entry is kMoE
  std::optional<MoE> moe;  // if it is

  [[nodiscard]] const std::vector<Bank>& banks() const { return moe ? moe->parts().banks : routed.banks; }
  [[nodiscard]] Device device() const { return banks().front().experts.device(); }
  [[nodiscard]] const ExpertsConfig& config() const { return banks().front().experts.config(); }
  [[nodiscard]] int top_k() const { return weights.router.top_k; }
  // "nvfp4", or "nf3+nvfp4" where the routed experts mix formats.
  [[nodiscard]] std::string format_names() const;
};

// The type of a bank's input and output.
inline DType token_type(const ExpertsConfig& config) {
  return config.format == Format::kF16 ? DType::kF16 : DType::kBF16;
}

struct SubjectOptions {
  Device device;
  std::optional<Entry> entry;  // unset: a checkpoint's whole layer if it can run as one, else the routed experts
  bool batch_invariant = false;

  // The rest describe random layers.
  bool bias = false;
  std::optional<Format> hybrid;     // the format of the last quarter of the local experts
  std::optional<int> shared_width;  // kMoE: unset is the routed experts' width, and 0 is no shared expert
  RouterConfig router;              // kMoE: all but top_k
};

Subject load_subject(const Checkpoint& checkpoint, int layer, std::optional<Precision> precision,
                     const SubjectOptions& options);

// Why random_subject() would refuse, or nothing.
std::optional<std::string> why_unsupported(const Variant& variant, const SubjectOptions& options);

// Quantized Gaussians, made on the device. Without `keep_weights` the oracle cannot check the layer.
Subject random_subject(const Variant& variant, const SubjectOptions& options, bool keep_weights);

}  // namespace moefuse::cli
