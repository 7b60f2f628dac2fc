// What a checkpoint's settings say about how its experts are quantized.
//
// That is enough to describe a model before its weights are at hand. Loading goes by each tensor's own name, type and
// shape, and takes from here only what those cannot tell: FP8's block, the reference's precision and the NF3 marker.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.hpp"
#include "moefuse/quantized.hpp"

namespace moefuse::checkpoint {

inline constexpr std::string_view kModelOptFile = "hf_quant_config.json";

struct Scheme {
  Format format = Format::kBF16;
  BlockShape block;
  Json unsupported;  // the setting that we have no format for, if any
};

// One scheme for every layer, but for some exceptions.
class SchemeByLayer {
 public:
  static constexpr int kEveryLayer = -1;

  void set(int layer, const Scheme& scheme);
  [[nodiscard]] const Scheme& at(int layer) const;

 private:
  Scheme usual_;
  std::map<int, Scheme> exceptions_;
};

struct Quantization {
  std::string method = "none";
  SchemeByLayer routed;
  SchemeByLayer shared;
  std::map<int, std::vector<Format>> tiers;  // each expert's format, in the layers of a hybrid
  BlockShape fp8_block;
  bool fp8_activations = true;  // whether the reference quantizes what FP8 weights multiply
  bool power_of_two_scales = false;
};

// `config` is the whole of config.json and `model` its part about the text model.
Quantization read_quantization(const fs::path& folder, const Json& config, const Json& model, int experts);

}  // namespace moefuse::checkpoint
