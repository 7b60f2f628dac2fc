// One linear layer's weights, in whichever of the published encodings a checkpoint has them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "checkpoint/shards.hpp"
#include "moefuse/quantized.hpp"

namespace moefuse::checkpoint {

inline constexpr BlockShape kMxfp8Block{.rows = 1, .cols = 32};

// How many blocks cover a size; the last may be partial.
constexpr std::int64_t blocks(std::int64_t size, std::int64_t block) { return (size + block - 1) / block; }

// A module, and what the config says it should hold.
struct LinearSpec {
  std::string module;
  std::int64_t rows = 0;  // N
  std::int64_t cols = 0;  // K
  BlockShape fp8_block;
  bool needs_bias = false;
  bool calibrated = false;  // whether to read the input's scale, which only precision nvfp4 uses
  int stack = 0;            // the experts along its first axis; 0 if it has no such axis
  int expert = 0;           // the one to read
  bool transposed = false;  // stacked as [E, K, N]
};

struct Linear {
  Quantized weights;      // [1, N, K]; plain weights may be F32, which only a quantizer can take
  TensorView bias;        // [1, N]
  float input_scale = 0;  // NVFP4's calibrated one, multiplied
  std::string name;       // the tensors that those came from
  std::string scales_name;
  std::string bias_name;
};

// The tensor with a module's weights or codes.
std::string weights_name(const TensorSource& source, const std::string& module);

// The module whose 8-bit or 4-bit codes this tensor holds, with the shape that they imply; nothing for any other
// tensor.
std::optional<LinearSpec> quantized_module_of(TensorSource& source, const std::string& name);

Linear read_linear(TensorSource& source, const LinearSpec& spec);

}  // namespace moefuse::checkpoint
