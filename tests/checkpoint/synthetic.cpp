#include "checkpoint/synthetic.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <tuple>

namespace moefuse::test {
namespace {

namespace fs = std::filesystem;

// Powers of two, so that inverting them is exact. Experts differ, and so do the input and the intermediate.
float calibrated_scale(int expert, bool down) { return std::ldexp(1.0F, (down ? -6 : -9) + (expert % 2)); }

// The exponents of F32 scales, rounded up.
Tensor as_e8m0(const Tensor& scales) {
  Tensor result(DType::kE8M0, scales.view().sizes());
  std::ranges::transform(scales.values<float>(), result.values<std::uint8_t>().begin(),
                         [](float scale) { return static_cast<std::uint8_t>(std::ilogb(scale) + 128); });
  return result;
}

TensorView reshaped(const TensorView& dense, const Shape& shape) {
  return TensorView::dense(dense.data, dense.dtype, shape);
}

}  // namespace

Scratch::Scratch() {
  std::string name = fs::temp_directory_path() / "moefuse modèle XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
  path_ = name;
}

Scratch::~Scratch() { fs::remove_all(path_); }

void Scratch::write(const std::string& file, std::string_view bytes) const {
  fs::create_directories((path_ / file).parent_path());
  std::ofstream(path_ / file, std::ios::binary) << bytes;
}

std::string Scratch::read(const std::string& file) const {
  std::string bytes(fs::file_size(path_ / file), '\0');
  std::ifstream(path_ / file, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

std::vector<std::string> Scratch::names() const {
  std::vector<std::string> names;
  for (const auto& entry : fs::recursive_directory_iterator(path_)) {
    names.push_back(entry.path().lexically_relative(path_));
  }
  std::ranges::sort(names);
  return names;
}

FileSizeLimit::FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
  ::getrlimit(RLIMIT_FSIZE, &before_);
  const rlimit lower{.rlim_cur = bytes, .rlim_max = before_.rlim_max};
  ::setrlimit(RLIMIT_FSIZE, &lower);
}

FileSizeLimit::~FileSizeLimit() {
  ::setrlimit(RLIMIT_FSIZE, &before_);
  std::signal(SIGXFSZ, handler_);
}

::testing::AssertionResult mentions(const std::exception& error, const std::vector<std::string>& parts) {
  const std::string_view message = error.what();
  for (const std::string& part : parts) {
    if (message.find(part) == std::string::npos)
      return ::testing::AssertionFailure() << part << " is not in: " << message;
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult within(const TensorView& actual, const reference::Expected& expected,
                                  reference::Bounds bounds) {
  const reference::Comparison result = reference::compare(reference::read(actual), expected, bounds);
  return ::testing::AssertionResult(result.passed) << "error " << result.whole << ", worst row " << result.worst_row;
}

Synthetic::Synthetic(const Layout& layout) : layout_(layout) {
  x = random_tensor(layout.storage[0].format == Format::kF16 ? DType::kF16 : DType::kBF16, {kTokens, layout.hidden},
                    random_);
  add("model.embed_tokens.weight", random_tensor(DType::kBF16, {11, layout.hidden}, random_));
  add_router();
  add_routed();
  if (layout.shared_width > 0) {
    reference::Bank bank{
        .weights = add_experts(layout.block + ".", layout.shared, layout.shared_storage, 0, layout.shared_width),
        .options = {.activation = layout.options.activation, .power_of_two_scales = layout.options.power_of_two_scales},
        .shared = true};
    if (layout.shared_storage.block.cols == 32) bank.options.precision = Precision::kBF16;
    if (layout.shared_gate) {
      bank.shared_gate = add(layout.block + ".shared_expert_gate.weight",
                             random_tensor(DType::kBF16, {1, layout.hidden}, random_, 0.1));
    }
    banks.push_back(bank);
  }

  write("config.json", fmt::format(R"({{"hidden_size": {}, "moe_intermediate_size": {}, "num_experts": {},
      "num_experts_per_tok": {}, "num_hidden_layers": 2, {}}})",
                                   layout.hidden, layout.intermediate, kExperts, layout.router.top_k, layout.config));
  if (!layout.modelopt_file.empty()) write("hf_quant_config.json", layout.modelopt_file);
  save();
}

TensorView Synthetic::add(const std::string& name, const Tensor& tensor) { return tensors[name] = keep(tensor); }

// Gate and up products come out near 1, so they reach the layouts' clamps.
Quantized Synthetic::draw(const Storage& storage, int experts, int rows, int cols) {
  const Tensor floats = random_tensor(DType::kF32, {experts, rows, cols}, random_, 1 / std::sqrt(cols));
  QuantizedTensor drawn = quantize(floats, storage.format, {.block = storage.block});
  if (storage.per_tensor) std::ranges::fill(drawn.scales.values<float>(), drawn.scales.values<float>()[0]);
  if (storage.format == Format::kFP8 && storage.scale_type) {
    drawn.scales =
        storage.scale_type == DType::kE8M0 ? as_e8m0(drawn.scales) : convert(drawn.scales, *storage.scale_type);
  }
  if (storage.divisors) {
    for (float& scale : drawn.global_scale.values<float>()) scale = std::exp2(std::round(std::log2(scale)));
  }
  for (const Tensor& part : {drawn.data, drawn.scales, drawn.global_scale}) keep(part);
  return drawn;
}

// No experts means one, without an axis for it.
Quantized Synthetic::add_linear(const std::string& module, const Storage& storage, int experts, int rows, int cols) {
  const Quantized weights = draw(storage, std::max(experts, 1), rows, cols);
  const auto stored = [&](const TensorView& view) {
    if (experts == 0) return reshaped(view, {view.shape[1], view.shape[2]});
    return layout_.transposed ? view.transposed(1, 2) : view;
  };
  tensors[module + storage.data] =
      storage.in_blocks ? reshaped(weights.data, {experts, rows, cols / 32, 16}) : stored(weights.data);
  if (storage.scales.empty()) return weights;

  TensorView& scales = tensors[module + storage.scales];
  scales = storage.per_tensor ? reshaped(weights.scales, {}) : stored(weights.scales);
  scales.dtype = storage.scale_type.value_or(scales.dtype);
  const auto add_factor = [&](const std::string& suffix, float value) {
    add(module + suffix,
        storage.divisors ? tensor_of(DType::kF32, {1}, {1 / value}) : tensor_of(DType::kF32, {}, {value}));
  };
  if (!storage.input_scale.empty()) {
    add_factor(storage.input_scale,
               calibrated_scale(static_cast<int>(banks.size()), module.ends_with(layout_.experts.down)));
  }
  if (experts > 0 && !storage.global_scale.empty()) {
    tensors[module + storage.global_scale] = weights.global_scale;
  } else if (!storage.global_scale.empty()) {
    add_factor(storage.global_scale, *static_cast<const float*>(weights.global_scale.data));
  }
  return weights;
}

ExpertWeights Synthetic::add_experts(const std::string& prefix, const Modules& modules, const Storage& storage,
                                     int experts, int width) {
  const int hidden = layout_.hidden;
  const bool fused = modules.gate.empty() && layout_.options.activation.gated();
  ExpertWeights weights{.up = add_linear(prefix + modules.up, storage, experts, fused ? 2 * width : width, hidden),
                        .down = add_linear(prefix + modules.down, storage, experts, hidden, width)};
  if (!modules.gate.empty()) weights.gate = add_linear(prefix + modules.gate, storage, experts, width, hidden);
  const GateUpOrder order = layout_.interleaved ? GateUpOrder::kInterleaved : GateUpOrder::kGateFirst;
  if (fused) std::tie(weights.gate, weights.up) = split_gate_up(weights.up, order);
  if (!layout_.biases.up.empty()) {
    const TensorView both = add(prefix + layout_.biases.up, random_tensor(DType::kBF16, {experts, 2 * width}, random_));
    std::tie(weights.gate_bias, weights.up_bias) = split_gate_up(both, order);
    weights.down_bias = add(prefix + layout_.biases.down, random_tensor(DType::kBF16, {experts, hidden}, random_));
  }
  return weights;
}

void Synthetic::add_routed() {
  const ExpertWeights stack = layout_.stacked ? add_experts(layout_.block + ".", layout_.experts, layout_.storage[0],
                                                            kExperts, layout_.intermediate)
                                              : ExpertWeights();
  for (int expert = 0; expert < kExperts; ++expert) {
    const Storage& storage = layout_.storage[expert % layout_.storage.size()];
    const std::string prefix = fmt::format("{}.experts.{}.", layout_.block, expert);
    banks.push_back({.weights = layout_.stacked
                                    ? stack.slice_experts(expert, 1)
                                    : add_experts(prefix, layout_.experts, storage, 0, layout_.intermediate),
                     .options = layout_.options,
                     .placement = {.first_expert = expert}});
  }
}

void Synthetic::add_router() {
  const std::string prefix = layout_.block + ".";
  const auto vector = [&](const std::string& name, DType dtype) {
    return name.empty() ? TensorView() : add(prefix + name, random_tensor(dtype, {kExperts}, random_, 0.3));
  };
  const Projection projection{.weight = add(prefix + layout_.router_weight,
                                            random_tensor(x.view().dtype, {kExperts, layout_.hidden}, random_, 0.1)),
                              .bias = vector(layout_.logits_bias, DType::kBF16)};
  RouterTables tables{.bias = vector(layout_.choice_bias, DType::kF32)};
  if (layout_.hashed) {
    const auto below = [&](int count) { return [this, count](std::int64_t) { return random_.between(0, count - 1); }; };
    tables.hash_table =
        add(prefix + "gate.tid2eid", tensor_from(DType::kI64, {11, layout_.router.top_k}, below(kExperts)));
    token_ids = tensor_from(DType::kI32, {kTokens}, below(11));
  }
  routing = reference::route(reference::router_logits(x, projection), layout_.router, tables, token_ids);
}

void Synthetic::save(bool sharded) const {
  std::map<std::string, std::vector<NamedTensor>> shards;
  std::string index;
  for (const auto& [name, view] : tensors) {
    const std::size_t expert = name.find(".experts.");
    const std::string shard = !sharded                      ? "model"
                              : expert == std::string::npos ? "rest"
                                                            : "expert-" + name.substr(expert + 9, 1);
    shards[shard + ".safetensors"].push_back({name, view});
    index += fmt::format(R"({}"{}": "{}.safetensors")", index.empty() ? "" : ",", name, shard);
  }
  fs::remove(path() / "model.safetensors");
  for (const auto& [file, contents] : shards) write_safetensors(path() / file, contents);
  if (sharded) write("model.safetensors.index.json", fmt::format(R"({{"weight_map": {{{}}}}})", index));
}

Tensor Synthetic::run(const MoE& layer) const {
  const Tensor out = poisoned(DType::kF32, {kTokens, layout_.hidden}, layer.device());
  layer.forward(copy_to(x, layer.device()), out, {}, copy_to(token_ids, layer.device()));
  return copy_to(out, Device::cpu());
}

reference::Expected Synthetic::expected(std::optional<Precision> precision) const {
  std::vector<reference::Bank> changed = banks;
  std::vector<Tensor> scales;
  for (reference::Bank& bank : changed) {
    if (!precision || (bank.shared && precision != Precision::kBF16)) continue;
    bank.options.precision = precision;
    if (precision != Precision::kNVFP4) continue;
    bank.options.input_scale = calibrated_scale(1, false);
    bank.weights.down_input_scale =
        scales.emplace_back(tensor_of(DType::kF32, {1}, {calibrated_scale(bank.placement.first_expert, true)}));
  }
  return reference::forward(changed, {.values = x}, routing.routes());
}

}  // namespace moefuse::test
