#include "support/random_bank.hpp"

#include <cmath>
#include <tuple>

#include "reference/host_tensor.hpp"

namespace moefuse::test {
namespace {

std::int64_t round_up(std::int64_t value, std::int64_t step) { return (value + step - 1) / step * step; }

Tensor swizzle(const TensorView& scales) {
  const std::int64_t rows = round_up(scales.shape[1], 128);
  const std::int64_t cols = round_up(scales.shape[2], 4);
  const Tensor swizzled = poisoned(scales.dtype, {scales.shape[0], rows, cols});
  auto* const bytes = static_cast<std::uint8_t*>(swizzled.view().data);
  const auto* next = static_cast<const std::uint8_t*>(scales.data);
  for (std::int64_t expert = 0; expert < scales.shape[0]; ++expert) {
    for (std::int64_t r = 0; r < scales.shape[1]; ++r) {
      std::uint8_t* const row = bytes + (expert * rows + r / 128 * 128) * cols + r % 32 * 16 + r / 32 % 4 * 4;
      for (std::int64_t c = 0; c < scales.shape[2]; ++c) row[c / 4 * 512 + c % 4] = *next++;
    }
  }
  return swizzled;
}

Tensor unpack_nf3(const Quantized& weights) {
  const auto* bytes = static_cast<const std::uint8_t*>(weights.data.data);
  return tensor_from(DType::kU8, {weights.experts(), weights.rows(), weights.cols()}, [&](std::int64_t i) {
    const std::uint8_t* word = bytes + i / 8 * 3;
    return ((word[0] | word[1] << 8 | word[2] << 16) >> (i % 8 * 3)) & 7;
  });
}

Tensor retype(const TensorView& scales, DType dtype) {
  const Tensor result = zeros(dtype, {scales.sizes().begin(), scales.sizes().end()});
  const reference::HostTensor old(scales);
  edit_elements(result, [&](const Extents& at, double) { return old(at[0], at[1], at[2]); });
  return result;
}

Data weight_data(const Case& c) { return c.data == Data::kOutliers && !c.outlier_weights ? Data::kGaussian : c.data; }

class Drawer {
 public:
  Drawer(const BankCase& bank, const Case& c, Random& random, Problem& owner)
      : bank_(bank), data_(weight_data(c)), random_(random), owner_(owner) {}

  Quantized matrix(std::int64_t rows, std::int64_t cols) {
    const double size = data_ == Data::kSameSigned ? 4.0 / cols : 1 / std::sqrt(cols);
    const Tensor floats = random_tensor(DType::kF32, {bank_.experts, rows, cols}, random_, size, data_);
    Quantized weights = owner_.quantized(floats, bank_.recipe);
    vary_scales(weights);
    store(weights);
    return weights;
  }

  TensorView bias(std::int64_t channels) {
    if (!bank_.bias) return {};
    return owner_.lay_out(random_tensor(*bank_.bias, {bank_.experts, channels}, random_, 0.5));
  }

  TensorView by_expert(double least, double most) {
    return owner_.lay_out_transposed(uniform_tensor(DType::kF32, {bank_.experts}, random_, least, most));
  }

 private:
  // Blocks and experts of one distribution get nearly equal scales, which would hide a scale read from the wrong place.
  void vary_scales(const Quantized& weights) {
    const auto vary = [&](const Extents&, double scale) { return scale * random_.uniform(0.6, 1.5); };
    if (weights.format == Format::kFP8) edit_elements(weights.scales, vary);
    if (weights.global_scale.present()) edit_elements(weights.global_scale, vary);
    if (!bank_.signed_scales) return;
    edit_elements(weights.scales, [&](const Extents&, double scale) {
      const int draw = random_.between(0, 9);
      return draw == 0 ? 0 : scale * (draw < 5 ? -1 : 1);
    });
  }

  void store(Quantized& weights) {
    if (bank_.scale_type) weights.scales = owner_.keep(retype(weights.scales, *bank_.scale_type));
    if (bank_.unpacked_codes) {
      weights.data = owner_.keep(unpack_nf3(weights));
      weights.unpacked_codes = true;
    }
    if (bank_.swizzled) {
      weights.scales = owner_.keep(swizzle(weights.scales));
      weights.scale_layout = ScaleLayout::kSwizzled128x4;
    }
    if (bank_.transposed) {
      weights.data = owner_.keep_transposed(weights.data);
      if (weights.scales.present() && !bank_.swizzled) weights.scales = owner_.keep_transposed(weights.scales);
    }
  }

  const BankCase& bank_;
  Data data_;
  Random& random_;
  Problem& owner_;
};

}  // namespace

ExpertWeights shard_of(ExpertWeights weights, std::int64_t first, std::int64_t count) {
  if (weights.gate) weights.gate = weights.gate->slice_rows(first, count);
  weights.up = weights.up.slice_rows(first, count);
  weights.down = weights.down.slice_cols(first, count);
  for (TensorView* bias : {&weights.gate_bias, &weights.up_bias}) {
    if (bias->present()) *bias = bias->slice(1, first, count);
  }
  return weights;
}

ExpertWeights random_weights(const BankCase& bank, const Case& c, Random& random, Problem& owner) {
  Drawer draw(bank, c, random, owner);
  const std::int64_t width =
      bank.shard_start == 0 ? bank.intermediate : round_up(bank.shard_start + bank.intermediate, 128);
  ExpertWeights weights{.down = draw.matrix(c.hidden, width), .down_bias = draw.bias(c.hidden)};
  if (bank.fused) {
    std::tie(weights.gate, weights.up) = split_gate_up(draw.matrix(2 * width, c.hidden), *bank.fused);
    if (bank.bias) std::tie(weights.gate_bias, weights.up_bias) = split_gate_up(draw.bias(2 * width), *bank.fused);
  } else {
    weights.up = draw.matrix(width, c.hidden);
    weights.up_bias = draw.bias(width);
    if (bank.activation.gated()) {
      weights.gate = draw.matrix(width, c.hidden);
      weights.gate_bias = draw.bias(width);
    }
  }
  if (bank.shard_start != 0) weights = shard_of(weights, bank.shard_start, bank.intermediate);
  if (bank.own_parameters) {
    weights.alpha = draw.by_expert(0.8, 2);
    weights.beta = draw.by_expert(0.5, 1.5);
    weights.limit = draw.by_expert(0.7, 3);
  }
  if (bank.calibrated) {
    weights.down_input_scale = draw.by_expert(3.0 / 2688, 20.0 / 2688);   // the lower ones clip
    if (bank.experts > 2) set_element(weights.down_input_scale, {2}, 0);  // one expert is left to find its own
  }
  return weights;
}

}  // namespace moefuse::test
