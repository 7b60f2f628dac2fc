#include "checkpoint/layer_reader.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "checkpoint/batch.hpp"

namespace moefuse::checkpoint {
namespace {

// The kernels have no FP8 scale groups as short as MXFP8's, but E4M3 times a power of two is exact in BF16.
void widen_mxfp8(TensorSource& source, Linear& linear) {
  const Quantized& weights = linear.weights;
  if (weights.scales.dtype != DType::kE8M0 || weights.format != Format::kFP8) return;
  if (weights.block.cols != kMxfp8Block.cols) return;
  linear.weights = Quantized::plain(source.keep(convert(dequantize(weights), DType::kBF16)));
}

// A run of ids needs no map.
Placement place(const BankWeights& bank, int experts, DeviceMemory& memory) {
  if (bank.shared) return {};
  if (bank.ids.back() - bank.ids.front() + 1 == std::ssize(bank.ids)) return {.first_expert = bank.ids.front()};
  const Tensor map(DType::kI32, {experts});
  const std::span<std::int32_t> slots = map.values<std::int32_t>();
  std::fill(slots.begin(), slots.end(), -1);
  for (int slot = 0; slot < std::ssize(bank.ids); ++slot) slots[bank.ids[slot]] = slot;
  return {.expert_map = memory.copy_of(map)};
}

}  // namespace

MutableView DeviceMemory::make(DType dtype, std::span<const std::int64_t> shape) {
  return owned.emplace_back(allocate_ ? allocate_(dtype, shape, device_) : Tensor(dtype, shape, device_));
}

Experts DeviceMemory::bank(const ExpertsConfig& config) {
  if (!allocate_) return {config, device_};  // owns its weights, so a copy of it may outlive the layer
  const auto row_bytes = static_cast<std::int64_t>(packed_bytes(config, device_));
  return {config, make(DType::kU8, std::array<std::int64_t, 2>{config.experts, row_bytes})};
}

TensorView DeviceMemory::copy_of(const TensorView& host) {
  if (!host.present()) return {};
  const MutableView own = make(host.dtype, host.sizes());
  copy(host, own);
  return own;
}

LayerReader::LayerReader(std::shared_ptr<const Shards> shards, const Config& config, const LayerInfo& layer,
                         const LoadOptions& options)
    : config_(config),
      layer_(layer),
      options_(options),
      source_(std::make_shared<TensorSource>(std::move(shards))),
      block_(*source_, config, layer.index, options.precision == Precision::kNVFP4) {
  weights_.owner = source_;
  weights_.router = layer.router;
  add_routed_experts();
}

void LayerReader::add_router_and_shared_expert() {
  if (config_.info.shared_intermediate > 0) add_shared_expert();
  add_router();
}

void LayerReader::check_formats(const StoredExpert& expert) const {
  for (const Linear* linear : expert.linears()) {
    if (linear->weights.data.dtype == DType::kF32) {
      source_->refuse(linear->name,
                      "is F32, which cannot be run without rounding; save the model in BF16 or F16, or "
                      "quantize it with `moefuse quantize`");
    }
    if (linear->weights.format != expert.up.weights.format) {
      source_->refuse(linear->name,
                      fmt::format("is {} but {} is {}; an expert needs one format", to_string(linear->weights.format),
                                  literal(expert.up.name), to_string(expert.up.weights.format)));
    }
  }
}

// Only the config says that 3-bit codes are NF3's.
void LayerReader::check_tier(const Linear& linear, int id) const {
  const auto tiers = config_.quantization.tiers.find(layer_.index);
  const bool mapped = tiers != config_.quantization.tiers.end();
  const Format format = linear.weights.format;
  if (mapped ? tiers->second[id] == format : format != Format::kNF3) return;
  source_->refuse(linear.name, fmt::format("looks like {}, but the config's hybrid_bit_map {}", to_string(format),
                                           mapped ? fmt::format("says {}", to_string(tiers->second[id]))
                                                  : "does not list its layer"));
}

void LayerReader::add_routed_experts() {
  const ModelInfo& info = config_.info;
  const Range ids = experts_of(options_.expert_parallel, info.experts);
  std::vector<BankWeights>& banks = weights_.banks;
  for (int id = ids.first; id < ids.end(); ++id) {
    const StoredExpert expert = block_.routed_expert(id);
    check_formats(expert);
    check_tier(expert.up, id);
    const Format format = expert.up.weights.format;
    const int step = channel_step(format);
    check_shard("tensor_parallel", options_.tensor_parallel, std::max(info.intermediate / step, 1),
                fmt::format("{} or more of the experts' {} channels", step, info.intermediate));

    auto bank = std::find_if(banks.begin(), banks.end(), [&](auto& b) { return b.config.format == format; });
    if (bank == banks.end()) {
      bank = banks.insert(bank, {.config = {.options = config_.options_for(format, false, options_.precision)}});
    }
    bank->ids.push_back(id);
    add_expert(bank - banks.begin(), expert, channels_of(options_.tensor_parallel, info.intermediate, format));
  }
}

// Every token goes through it, so all ranks of both kinds share the work.
void LayerReader::add_shared_expert() {
  StoredExpert expert = block_.shared_expert();
  if (expert.gate) widen_mxfp8(*source_, *expert.gate);
  widen_mxfp8(*source_, expert.up);
  widen_mxfp8(*source_, expert.down);
  check_formats(expert);

  const Format format = expert.up.weights.format;
  const Format routed = weights_.banks[0].config.format;
  if ((format == Format::kF16) != (routed == Format::kF16)) {
    source_->refuse(expert.up.name, fmt::format("is {}, which cannot run in one layer with {} experts; expected both "
                                                "or neither to be f16",
                                                to_string(format), to_string(routed)));
  }
  const Shard outer = options_.expert_parallel;
  const Shard inner = options_.tensor_parallel;
  const Shard among_all{.rank = outer.rank * inner.size + inner.rank, .size = outer.size * inner.size};
  const Range channels = channels_of(among_all, config_.info.shared_intermediate, format);
  if (channels.count == 0) return;

  // A precision that was asked for is meant for the routed experts. It holds here too if this format has it.
  ExpertsConfig trial{.format = format, .experts = 1, .hidden = 128, .intermediate = 128};
  trial.options.precision = options_.precision;
  const std::optional<Precision> precision = why_unsupported(trial) ? std::nullopt : options_.precision;
  weights_.banks.push_back({.config = {.options = config_.options_for(format, true, precision)}, .shared = true});
  add_expert(weights_.banks.size() - 1, expert, channels);
}

void LayerReader::add_expert(std::size_t bank_index, const StoredExpert& expert, Range channels) {
  ExpertWeights weights{
      .up = expert.up.weights, .down = expert.down.weights, .up_bias = expert.up.bias, .down_bias = expert.down.bias};
  if (expert.gate) {
    weights.gate = expert.gate->weights;
    weights.gate_bias = expert.gate->bias;
  }
  if (expert.down.input_scale > 0) {
    const Tensor scale(DType::kF32, {1});
    scale.values<float>()[0] = expert.down.input_scale;
    weights.down_input_scale = source_->keep(scale);
  }

  BankWeights& bank = weights_.banks[bank_index];
  ExpertsOptions options = bank.config.options;
  options.batch_invariant = options_.batch_invariant;
  // Tokens are quantized once for the whole bank, and the largest scale clips none that calibration saw.
  options.input_scale =
      std::max({options.input_scale, expert.up.input_scale, expert.gate ? expert.gate->input_scale : 0});
  const bool had_bias = bank.config.has_bias;
  try {
    bank.config = ExpertsConfig::of(bank.experts.emplace_back(slice_channels(weights, channels)), options);
  } catch (const std::invalid_argument& error) {
    refuse(expert, error.what());
  }
  bank.config.experts = static_cast<int>(bank.experts.size());
  bank.config.has_bias = bank.config.has_bias || had_bias;
  stored_.resize(weights_.banks.size());
  stored_[bank_index].push_back(expert);
}

void LayerReader::add_router() {
  const int experts = config_.info.experts;
  const int hidden = config_.info.hidden;
  const auto read = [&](std::initializer_list<std::string_view> names, std::initializer_list<std::int64_t> shape) {
    const std::string name = source_->find(block_.prefix(), names);
    const TensorView values = source_->floats(name, shape);
    source_->require_finite(name, values);
    return values;
  };

  TensorView& weight = weights_.projection.weight;
  TensorView& gate = weights_.shared_gate;
  weight = read({"gate.weight", "router.weight", "router.layer.weight"}, {experts, hidden});
  if (layer_.shared_gate && weights_.banks.back().shared) gate = read({"shared_expert_gate.weight"}, {1, hidden});
  const DType tokens = weights_.banks[0].config.format == Format::kF16 ? DType::kF16 : DType::kBF16;
  if (weight.dtype != tokens || (gate.present() && gate.dtype != tokens)) {
    weight = source_->as_f32(weight);
    gate = source_->as_f32(gate);
  }

  if (config_.has_biases()) weights_.projection.bias = source_->as_f32(read({"router.bias", "gate.bias"}, {experts}));
  if (layer_.router_bias) {
    weights_.tables.bias =
        source_->as_f32(read({"gate.e_score_correction_bias", "e_score_correction_bias", "gate.bias"}, {experts}));
  }
  if (layer_.hash_routed) {
    const std::string name = block_.prefix() + "gate.tid2eid";
    const TensorView table = source_->view(name);
    if ((table.dtype != DType::kI32 && table.dtype != DType::kI64) || table.shape[0] == 0 ||
        !has_shape(table, {table.shape[0], layer_.router.top_k})) {
      source_->refuse_shape(name, fmt::format("I32 or I64 [vocabulary, {}]", layer_.router.top_k));
    }
    weights_.tables.hash_table = table;
  }
}

// The library refused an expert. Finds the tensor to name.
void LayerReader::blame(const StoredExpert& expert, std::string_view reason) const {
  for (const Linear* linear : expert.linears()) {
    if (linear->bias.present()) source_->require_finite(linear->bias_name, linear->bias);
    // With every code set to one that is finite and not zero, what is not finite comes from the scales.
    Quantized weights = linear->weights;
    if (weights.scales.present()) {
      static constexpr std::uint8_t kPlainCodes = 0x11;
      weights.data.data = &kPlainCodes;
      weights.data.strides = {};
      source_->require_finite(linear->scales_name, dequantize(weights));
    }
    source_->require_finite(linear->name, dequantize(linear->weights));
  }
  refuse(expert, reason);
}

void LayerReader::refuse(const StoredExpert& expert, std::string_view reason) const {
  source_->refuse(expert.up.name, fmt::format("is part of an expert that cannot be run: {}", reason));
}

Experts LayerReader::pack_bank(std::size_t bank_index, DeviceMemory& memory) const {
  const BankWeights& bank = weights_.banks[bank_index];
  Experts experts = memory.bank(bank.config);
  Batcher batcher;
  for (int first = 0; first < bank.config.experts;) {
    const ExpertWeights batch = batcher.next(std::span(bank.experts).subspan(first));
    const auto count = static_cast<int>(batch.up.experts());
    try {
      experts.load(first, batch);
    } catch (const std::invalid_argument&) {
      // One at a time, to find the expert at fault.
      for (int slot = first; slot < first + count; ++slot) {
        try {
          experts.load(slot, bank.experts[slot]);
        } catch (const std::invalid_argument& error) {
          blame(stored_[bank_index][slot], error.what());
        }
      }
      throw;
    }
    source_->release_pages();
    first += count;
  }
  return experts;
}

std::vector<Bank> LayerReader::pack(DeviceMemory& memory) const {
  std::vector<Bank> banks;
  banks.reserve(weights_.banks.size());
  for (const BankWeights& bank : weights_.banks) {
    banks.push_back({.experts = pack_bank(banks.size(), memory),
                     .placement = place(bank, config_.info.experts, memory),
                     .shared = bank.shared});
  }
  return banks;
}

}  // namespace moefuse::checkpoint
