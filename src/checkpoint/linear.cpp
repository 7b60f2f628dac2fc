#include "checkpoint/linear.hpp"

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <vector>

namespace moefuse::checkpoint {
namespace {

// What each producer appends to a module's name.
struct Encoding {
  std::string_view data;
  std::string_view scales;
  std::string_view global_scale;
  std::string_view input_scale;
  bool divides = false;  // by those two
};

constexpr auto kEncodings = std::to_array<Encoding>({
    {".weight_packed", ".weight_scale", ".weight_global_scale", ".input_global_scale",
     true},                                                           // compressed-tensors, NF3
    {".weight", ".weight_scale", ".weight_scale_2", ".input_scale"},  // ModelOpt, and compressed-tensors' FP8
    {".weight", ".weight_scale_inv"},                                 // DeepSeek-V3: multiplied, despite the name
    {".weight", ".scale"},                                            // DeepSeek-V4
    {".weight", ".weight_scale_fp8"},                                 // a hybrid's shared expert
    {"", "_weight_scale", "_weight_scale_2", "_input_scale"},         // stacked, by ModelOpt
    {"", "_scale_inv"},                                               // stacked, by transformers
    {"_blocks", "_scales"},                                           // gpt-oss
    {".blocks", ".scales"},                                           // gpt-oss, in OpenAI's own layout
});

// [E, N, K/32, 16] as [E, N, K/2].
TensorView merge_blocks(const TensorView& data) {
  if (data.rank != 4) return data;
  return TensorView::dense(data.data, data.dtype, {data.shape[0], data.shape[1], data.shape[2] * data.shape[3]});
}

class LinearReader {
 public:
  LinearReader(TensorSource& source, const LinearSpec& spec) : source_(source), spec_(spec) {}

  Linear read() && {
    linear_.name = weights_name(source_, spec_.module);
    const TensorView data = matrix(merge_blocks(source_.view(linear_.name)));
    linear_.weights.data = data;
    const std::int64_t cols = spec_.cols;
    if (is_float(data.dtype)) {
      require_data(cols);
      linear_.weights.format = data.dtype == DType::kF16 ? Format::kF16 : Format::kBF16;
    } else if (data.dtype == DType::kE4M3) {
      require_data(cols);
      read_fp8_scales();
    } else if (data.dtype == DType::kU8) {
      const bool three_bits = cols % 32 == 0 && data.shape[2] == cols / 8 * 3;
      require_data(three_bits ? cols / 8 * 3 : cols / 2);
      read_group_scales(three_bits);
    } else {
      source_.refuse_shape(linear_.name, "BF16, F16, F8_E4M3 or U8; integer weights such as int4 cannot be run");
    }
    read_bias();
    return std::move(linear_);
  }

 private:
  [[nodiscard]] std::string named(std::string_view suffix) const { return spec_.module + std::string(suffix); }

  // The expert's [1, rows, cols] of a tensor, or an absent view if the tensor has other axes.
  [[nodiscard]] TensorView matrix(const TensorView& tensor) const {
    if (spec_.stack == 0 && tensor.rank == 2) return tensor.batched();
    if (spec_.stack == 0 || tensor.rank != 3 || tensor.shape[0] != spec_.stack) return {.dtype = tensor.dtype};
    return (spec_.transposed ? tensor.transposed(1, 2) : tensor).slice(0, spec_.expert, 1);
  }

  // The shape that matrix() turns into [1, rows, cols].
  [[nodiscard]] std::string stored_shape(std::int64_t rows, std::int64_t cols) const {
    if (spec_.transposed) std::swap(rows, cols);
    return spec_.stack == 0 ? fmt::format("[{}, {}]", rows, cols)
                            : fmt::format("[{}, {}, {}]", spec_.stack, rows, cols);
  }

  void require_data(std::int64_t width) const {
    if (!has_shape(linear_.weights.data, {1, spec_.rows, width})) {
      source_.refuse_shape(linear_.name, stored_shape(spec_.rows, width) + ", going by config.json");
    }
  }

  const Encoding& find_encoding() {
    std::vector<std::string> tried;
    for (const Encoding& encoding : kEncodings) {
      if (named(encoding.data) != linear_.name) continue;
      linear_.scales_name = tried.emplace_back(named(encoding.scales));
      if (source_.shards().contains(linear_.scales_name)) return encoding;
    }
    source_.shards().refuse_missing(tried);
  }

  // The expert's one number in a tensor of scalars, or an absent view.
  [[nodiscard]] TensorView scalar(const TensorView& tensor) const {
    const std::int64_t count = tensor.elements();
    if (count == 0 || (count != 1 && (count != spec_.stack || tensor.shape[0] != count))) return {};
    return TensorView::dense(tensor.data, tensor.dtype, {count}).slice(0, count == 1 ? 0 : spec_.expert, 1);
  }

  float read_factor(const std::string& name, bool divides) {
    const TensorView stored = scalar(source_.view(name));
    if (!is_float(stored.dtype)) source_.refuse_shape(name, "one F32, BF16 or F16 number");
    const float value = *static_cast<const float*>(source_.as_f32(stored).data);
    const float factor = divides ? 1 / value : value;
    if (!std::isfinite(value) || !std::isfinite(factor) || factor < 0) {
      source_.refuse(name, fmt::format("is {}; expected a finite scale above 0",
                                       std::isnan(value) ? "NaN" : fmt::format("{}", value)));
    }
    return factor;
  }

  void read_fp8_scales() {
    find_encoding();
    Quantized& weights = linear_.weights;
    weights.format = Format::kFP8;
    TensorView stored = source_.view(linear_.scales_name);
    if (stored.dtype == DType::kU8) stored.dtype = DType::kE8M0;
    const bool typed = is_float(stored.dtype) || stored.dtype == DType::kE8M0;

    const auto scale_rows = [&](BlockShape block) { return blocks(spec_.rows, block.rows); };
    const auto scale_cols = [&](BlockShape block) { return block.cols == 0 ? 1 : blocks(spec_.cols, block.cols); };
    weights.scales =
        spec_.stack == 0 && stored.rank == 1 ? stored.batched().transposed(0, 1).batched() : matrix(stored);
    for (const BlockShape block : {spec_.fp8_block, BlockShape::per_channel(), kMxfp8Block}) {
      weights.block = block;
      if (typed && has_shape(weights.scales, {1, scale_rows(block), scale_cols(block)})) return;
    }
    // One scale for the whole tensor is the same scale for each channel.
    weights.block = BlockShape::per_channel();
    weights.scales = scalar(stored);
    if (!typed || !weights.scales.present()) {
      source_.refuse_shape(
          linear_.scales_name,
          "F32, BF16, F16 or F8_E8M0 " + stored_shape(scale_rows(spec_.fp8_block), scale_cols(spec_.fp8_block)));
    }
    weights.scales = TensorView::dense(weights.scales.data, stored.dtype, {1, spec_.rows, 1});
    weights.scales.strides = {};
  }

  void read_group_scales(bool three_bits) {
    const Encoding& encoding = find_encoding();
    Quantized& weights = linear_.weights;
    weights.scales = matrix(source_.view(linear_.scales_name));
    const auto fits = [&](DType dtype, int group) {
      return (weights.scales.dtype == dtype || weights.scales.dtype == DType::kU8) && spec_.cols % group == 0 &&
             has_shape(weights.scales, {1, spec_.rows, spec_.cols / group});
    };
    const auto shape = [&](int group) { return stored_shape(spec_.rows, spec_.cols / group); };

    if (three_bits) {
      if (!fits(DType::kE4M3, 32)) source_.refuse_shape(linear_.scales_name, "F8_E4M3 " + shape(32));
      weights.format = Format::kNF3;
    } else if (fits(DType::kE8M0, 32)) {
      weights.format = Format::kMXFP4;
    } else if (fits(DType::kE4M3, 16) && !encoding.global_scale.empty()) {
      weights.format = Format::kNVFP4;
      read_nvfp4_factors(encoding);
    } else {
      source_.refuse_shape(linear_.scales_name,
                           fmt::format("F8_E4M3 {} for NVFP4, or F8_E8M0 or U8 {} for MXFP4", shape(16), shape(32)));
    }
  }

  void read_nvfp4_factors(const Encoding& encoding) {
    const Tensor global_scale(DType::kF32, {1});
    global_scale.values<float>()[0] = read_factor(named(encoding.global_scale), encoding.divides);
    linear_.weights.global_scale = source_.keep(global_scale);
    const std::string input_scale = named(encoding.input_scale);
    if (spec_.calibrated && source_.shards().contains(input_scale)) {
      linear_.input_scale = read_factor(input_scale, encoding.divides);
    }
  }

  void read_bias() {
    // OpenAI's own layout has "mlp1_bias" beside "mlp1_weight".
    constexpr std::string_view kWeight = "_weight";
    std::string stem = spec_.module;
    if (stem.ends_with(kWeight)) stem.resize(stem.size() - kWeight.size());
    const std::string name = stem + (spec_.stack == 0 ? ".bias" : "_bias");
    if (!spec_.needs_bias && !source_.shards().contains(name)) return;
    linear_.bias_name = name;
    linear_.bias = spec_.stack == 0 ? source_.floats(name, {spec_.rows}).batched()
                                    : source_.floats(name, {spec_.stack, spec_.rows}).slice(0, spec_.expert, 1);
  }

  TensorSource& source_;
  const LinearSpec& spec_;
  Linear linear_;
};

}  // namespace

std::string weights_name(const TensorSource& source, const std::string& module) {
  return source.find(module, {".weight", ".weight_packed", "", "_blocks", ".blocks"});
}

std::optional<LinearSpec> quantized_module_of(TensorSource& source, const std::string& name) {
  if (!name.ends_with(".weight") && !name.ends_with(".weight_packed")) return std::nullopt;
  if (source.shards().shard_of(name).entry(name).shape.size() != 2) return std::nullopt;
  const TensorView data = source.view(name);
  if (is_float(data.dtype)) return std::nullopt;
  return LinearSpec{.module = name.substr(0, name.rfind('.')),
                    .rows = data.shape[0],
                    .cols = data.shape[1] * (data.dtype == DType::kU8 ? 2 : 1)};
}

Linear read_linear(TensorSource& source, const LinearSpec& spec) { return LinearReader(source, spec).read(); }

}  // namespace moefuse::checkpoint
