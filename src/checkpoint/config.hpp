// A model's MoE layers, from its config.json.
#pragma once

#include <string_view>

#include "checkpoint/families.hpp"
#include "checkpoint/quantization.hpp"
#include "moefuse/checkpoint.hpp"

namespace moefuse::checkpoint {

inline constexpr std::string_view kConfigFile = "config.json";
inline constexpr int kMaxLayers = 1024;

struct Config {
  const Family* family = nullptr;
  Quantization quantization;
  ModelInfo info;

  static Config read(const fs::path& folder);

  // How the model's own code runs experts of this format, unless another precision is wanted.
  [[nodiscard]] ExpertsOptions options_for(Format format, bool shared, std::optional<Precision> wanted = {}) const;
  [[nodiscard]] bool has_biases() const { return family->expert == Expert::kClampedBiased; }
};

}  // namespace moefuse::checkpoint
