#include "checkpoint/output_layout.hpp"

#include <fmt/core.h>

#include <array>

namespace moefuse::checkpoint {
namespace {

constexpr std::string_view kGlobalScale = ".weight_global_scale";
constexpr std::string_view kBias = ".bias";

Entry entry(DType dtype, std::initializer_list<std::int64_t> shape) { return Entry::of(dtype, shape); }

Entry scales_entry(Format format, std::int64_t rows, std::int64_t cols) {
  constexpr BlockShape kBlock;
  switch (format) {
    case Format::kFP8: return entry(DType::kF32, {blocks(rows, kBlock.rows), blocks(cols, kBlock.cols)});
    case Format::kNVFP4: return entry(DType::kE4M3, {rows, cols / 16});
    case Format::kMXFP4: return entry(DType::kU8, {rows, cols / 32});
    default: return entry(DType::kE4M3, {rows, cols / 32});
  }
}

Entry data_entry(Format format, std::int64_t rows, std::int64_t cols) {
  if (format == Format::kFP8) return entry(DType::kE4M3, {rows, cols});
  return entry(DType::kU8, {rows, format == Format::kNF3 ? cols / 8 * 3 : cols / 2});
}

std::string compressed_tensors_settings(Format format, std::string_view ignored) {
  std::string_view packing = "float-quantized";
  std::string_view weights = R"("num_bits": 8, "strategy": "block", "block_structure": [128, 128])";
  std::string_view activations =
      R"({"type": "float", "num_bits": 8, "strategy": "group", "group_size": 128, "symmetric": true, "dynamic": true})";
  if (format == Format::kNVFP4) {
    packing = "nvfp4-pack-quantized";
    weights = R"("num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn")";
  } else if (format == Format::kMXFP4) {
    packing = "mxfp4-pack-quantized";
    weights = R"("num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8")";
  }
  if (format != Format::kFP8) activations = "null";
  return fmt::format(
      R"({{"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": "{0}", "ignore": [{1}],
           "config_groups": {{"group_0": {{"targets": [{2}], "format": "{0}", "input_activations": {3},
             "weights": {{"type": "float", "symmetric": true, "dynamic": false, {4}}}}}}}}})",
      packing, ignored, literal(R"(re:.*\.experts\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)$)"), activations,
      weights);
}

std::string hybrid_settings(const ModelInfo& info, std::string_view ignored) {
  const std::string bits = join(std::vector<std::string>(info.experts, "3"), ",");
  std::vector<std::string> rows;
  rows.reserve(info.layers.size());
  for (const LayerInfo& layer : info.layers) rows.push_back(fmt::format(R"("{}": [{}])", layer.index, bits));
  return fmt::format(
      R"({{"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": [{}],
           "hybrid_bit_map": {{{}}}}})",
      ignored, join(rows, ","));
}

}  // namespace

OutputLayout::OutputLayout(const Config& config, Format format, bool stacked_input)
    : info_(config.info), format_(format), stacked_(stacked_input && format == Format::kMXFP4 && config.has_biases()) {}

std::vector<Group> OutputLayout::groups(const Block& block, const StoredExpert& stored, int expert) const {
  const std::vector<const Linear*> inputs = stored.linears();
  if (stacked_) {
    return {{{inputs[0], inputs[1]}, {block.prefix() + std::string(kFusedNames.up)}},
            {{inputs[2]}, {block.prefix() + std::string(kFusedNames.down)}}};
  }
  const std::vector<std::string> modules = block.separate_modules(expert);
  // Gate and up get one global scale, since some engines apply the gate's to both.
  if (format_ == Format::kNVFP4 && stored.gate) {
    return {{{inputs[0], inputs[1]}, {modules[0], modules[1]}}, {{inputs[2]}, {modules[2]}}};
  }
  std::vector<Group> result;
  result.reserve(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) result.push_back({{inputs[i]}, {modules[i]}});
  return result;
}

std::string OutputLayout::data_name(const std::string& module) const {
  return module + (stacked_ ? "_blocks" : format_ == Format::kFP8 ? ".weight" : ".weight_packed");
}

std::string OutputLayout::scales_name(const std::string& module) const {
  return module + (stacked_ ? "_scales" : ".weight_scale");
}

void OutputLayout::plan(const Group& group, ByName<Entry>& entries) const {
  const std::int64_t rows = group.rows() / std::ssize(group.modules);
  const std::int64_t cols = group.cols();
  for (std::size_t i = 0; i < group.modules.size(); ++i) {
    const std::string& module = group.modules[i];
    if (stacked_) {
      entries[data_name(module)] = entry(DType::kU8, {info_.experts, rows, cols / 32, 16});
      entries[scales_name(module)] = entry(DType::kU8, {info_.experts, rows, cols / 32});
      continue;
    }
    entries[data_name(module)] = data_entry(format_, rows, cols);
    entries[scales_name(module)] = scales_entry(format_, rows, cols);
    if (format_ == Format::kNVFP4) entries[module + std::string(kGlobalScale)] = entry(DType::kF32, {1});
    const TensorView& bias = group.inputs[i]->bias;
    if (bias.present()) entries[module + std::string(kBias)] = entry(bias.dtype, {rows});
  }
}

void OutputLayout::write(const Group& group, int expert, const QuantizedTensor& quantized,
                         const SafetensorsWriter& writer) const {
  const std::int64_t parts = std::ssize(group.modules);
  for (std::int64_t part = 0; part < parts; ++part) {
    const auto write_rows = [&](const std::string& name, const TensorView& all) {
      const TensorView rows = all.slice(1, part * all.shape[1] / parts, all.shape[1] / parts);
      writer.write(name, rows, stacked_ ? expert * rows.elements() * size_of(rows.dtype) : 0);
    };
    const std::string& module = group.modules[part];
    write_rows(data_name(module), quantized.data);
    write_rows(scales_name(module), quantized.scales);
    if (format_ == Format::kNVFP4) {
      // compressed-tensors divides by it.
      const Tensor divisor = copy_to(quantized.global_scale, Device::cpu());
      divisor.values<float>()[0] = 1 / divisor.values<float>()[0];
      writer.write(module + std::string(kGlobalScale), divisor);
    }
    const TensorView& bias = group.inputs[part]->bias;
    if (bias.present() && !stacked_) writer.write(module + std::string(kBias), bias);
  }
}

std::string OutputLayout::settings(std::span<const std::string> plain_modules) const {
  std::vector<std::string> literals;
  for (const std::string& module : plain_modules) literals.push_back(literal(module));
  const std::string ignored = join(literals, ",");
  if (stacked_) return fmt::format(R"({{"quant_method": "mxfp4", "modules_to_not_convert": [{}]}})", ignored);
  return format_ == Format::kNF3 ? hybrid_settings(info_, ignored) : compressed_tensors_settings(format_, ignored);
}

}  // namespace moefuse::checkpoint
