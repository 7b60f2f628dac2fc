// How quantized experts are named, shaped and announced in the checkpoints that we write.
//
//   fp8, nvfp4, mxfp4   compressed-tensors, a module for each projection of each expert
//   mxfp4 for gpt-oss   that model's own stacked blocks
//   nf3                 the NVFP4 and NF3 hybrid, with every expert in its 3-bit tier
#pragma once

#include <span>
#include <string>
#include <vector>

#include "checkpoint/block.hpp"

namespace moefuse::checkpoint {

// Weights that are quantized as one matrix, whose rows then divide evenly between the modules.
struct Group {
  std::vector<const Linear*> inputs;
  std::vector<std::string> modules;

  [[nodiscard]] bool interleaved() const { return inputs.size() > modules.size(); }
  [[nodiscard]] std::int64_t rows() const { return std::ssize(inputs) * inputs[0]->weights.data.shape[1]; }
  [[nodiscard]] std::int64_t cols() const { return inputs[0]->weights.data.shape[2]; }
};

class OutputLayout {
 public:
  OutputLayout(const Config& config, Format format, bool stacked_input);

  // Whether biases stay in the tensors that they came in.
  [[nodiscard]] bool stacked() const { return stacked_; }
  [[nodiscard]] std::vector<Group> groups(const Block& block, const StoredExpert& stored, int expert) const;

  void plan(const Group& group, ByName<Entry>& entries) const;
  void write(const Group& group, int expert, const QuantizedTensor& quantized, const SafetensorsWriter& writer) const;

  // The value of quantization_config, as JSON.
  [[nodiscard]] std::string settings(std::span<const std::string> plain_modules) const;

 private:
  [[nodiscard]] std::string data_name(const std::string& module) const;
  [[nodiscard]] std::string scales_name(const std::string& module) const;

  const ModelInfo& info_;
  Format format_;
  bool stacked_;
};

}  // namespace moefuse::checkpoint
