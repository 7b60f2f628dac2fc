#include "cli/subject.hpp"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

#include "cli/text.hpp"
#include "moefuse/random.hpp"

namespace moefuse::cli {
namespace {

// Experts are made in runs of about this many weights a matrix, which bounds the unquantized copy.
constexpr std::int64_t kWeightsPerRun = std::int64_t{1} << 28;
constexpr float kBiasDeviation = 0.25F;

// Makes seeded tensors, and keeps them alive until told to forget them.
class RandomTensors {
 public:
  explicit RandomTensors(Device device) : device_(device) {}

  Tensor normal(DType dtype, std::initializer_list<std::int64_t> shape, float deviation) {
    Tensor tensor(dtype, shape, device_);
    fill_normal(tensor, ++seed_, deviation);
    return tensor;
  }

  // Its products with tokens of unit variance have unit variance too.
  Tensor projection(DType dtype, std::int64_t rows, std::int64_t cols) {
    return normal(dtype, {rows, cols}, unit_gain(cols));
  }

  ExpertWeights experts(const ExpertsConfig& config, int count) {
    ExpertWeights weights{.gate = matrices(config, count, config.intermediate, config.hidden),
                          .up = matrices(config, count, config.intermediate, config.hidden),
                          .down = matrices(config, count, config.hidden, config.intermediate)};
    if (config.has_bias) {
      weights.gate_bias = bias(count, config.intermediate);
      weights.up_bias = bias(count, config.intermediate);
      weights.down_bias = bias(count, config.hidden);
    }
    return weights;
  }

  void forget() {
    matrices_.clear();
    biases_.clear();
  }

 private:
  static float unit_gain(std::int64_t cols) { return 1 / std::sqrt(static_cast<float>(cols)); }

  Quantized matrices(const ExpertsConfig& config, int count, int rows, int cols) {
    const Tensor floats = normal(token_type(config), {count, rows, cols}, unit_gain(cols));
    return matrices_.emplace_back(quantize(floats, config.format));
  }

  TensorView bias(int count, int channels) {
    return biases_.emplace_back(normal(DType::kF32, {count, channels}, kBiasDeviation));
  }

  Device device_;
  std::uint64_t seed_ = 0;
  std::vector<QuantizedTensor> matrices_;
  std::vector<Tensor> biases_;
};

// The layer's banks, with no weights yet.
std::vector<BankWeights> plan_banks(const Variant& variant, const SubjectOptions& options) {
  const Shape& shape = variant.shape;
  const auto config = [&](Format format, int experts, int width) {
    return ExpertsConfig{.format = format,
                         .experts = experts,
                         .hidden = shape.hidden,
                         .intermediate = width,
                         .has_bias = options.bias,
                         .options = {.precision = variant.precision, .batch_invariant = options.batch_invariant}};
  };
  std::vector<BankWeights> banks;
  const auto add_routed = [&](Format format, int first, int count) {
    std::vector<int> ids(count);
    std::iota(ids.begin(), ids.end(), first);
    banks.push_back({.config = config(format, count, shape.intermediate), .ids = ids});
  };

  const int others = options.hybrid ? shape.local / 4 : 0;
  add_routed(variant.format, 0, shape.local - others);
  if (others > 0) add_routed(*options.hybrid, shape.local - others, others);
  const int shared_width = options.shared_width.value_or(shape.intermediate);
  if (options.entry == Entry::kMoE && shared_width > 0) {
    banks.push_back({.config = config(variant.format, 1, shared_width), .shared = true});
  }
  return banks;
}

Experts pack_random(BankWeights& bank, RandomTensors& random, Device device, bool keep_weights) {
  const ExpertsConfig& config = bank.config;
  const int run = static_cast<int>(
      std::clamp<std::int64_t>(kWeightsPerRun / config.hidden / config.intermediate, 1, config.experts));
  Experts experts(config, device);
  for (int first = 0; first < config.experts; first += run) {
    const int count = std::min(run, config.experts - first);
    const ExpertWeights weights = random.experts(config, count);
    experts.load(first, weights);
    if (keep_weights) {
      for (int expert = 0; expert < count; ++expert) bank.experts.push_back(weights.slice_experts(expert, 1));
    } else {
      random.forget();
    }
  }
  return experts;
}

}  // namespace

std::string Subject::format_names() const {
  std::vector<Bank> named = banks();
  std::erase_if(named, [](const Bank& bank) { return bank.shared; });
  return join(named, "+", [](const Bank& bank) { return to_string(bank.experts.config().format); });
}

Subject load_subject(const Checkpoint& checkpoint, int layer, std::optional<Precision> precision,
                     const SubjectOptions& options) {
  const ModelInfo& info = checkpoint.info();
  const LoadOptions load{.device = options.device, .precision = precision, .batch_invariant = options.batch_invariant};
  Subject subject{.name = info.family,
                  .entry = options.entry.value_or(info.routed_only.empty() ? Entry::kMoE : Entry::kExperts),
                  .experts = info.experts,
                  .weights = checkpoint.weights(layer, load)};
  if (subject.entry == Entry::kMoE) {
    subject.moe = checkpoint.load(layer, load);
  } else {
    subject.routed = checkpoint.load_routed(layer, load);
    std::erase_if(subject.weights.banks, [](const BankWeights& bank) { return bank.shared; });
  }
  return subject;
}

std::optional<std::string> why_unsupported(const Variant& variant, const SubjectOptions& options) {
  for (const BankWeights& bank : plan_banks(variant, options)) {
    if (auto reason = why_unsupported(bank.config)) return reason;
  }
  return std::nullopt;
}

Subject random_subject(const Variant& variant, const SubjectOptions& options, bool keep_weights) {
  const Shape& shape = variant.shape;
  const auto random = std::make_shared<RandomTensors>(options.device);
  Subject subject{.name = shape.name,
                  .entry = options.entry.value_or(Entry::kExperts),
                  .experts = shape.experts,
                  .weights = {.router = options.router, .banks = plan_banks(variant, options), .owner = random}};
  LayerWeights& weights = subject.weights;
  weights.router.top_k = shape.top_k;

  std::vector<Bank> banks;
  banks.reserve(weights.banks.size());
  for (BankWeights& bank : weights.banks) {
    banks.push_back({.experts = pack_random(bank, *random, options.device, keep_weights),
                     .placement = {.first_expert = bank.shared ? 0 : bank.ids.front()},
                     .shared = bank.shared});
  }
  if (subject.entry == Entry::kMoE) {
    const Tensor projection = random->projection(token_type(weights.banks.front().config), shape.experts, shape.hidden);
    weights.projection.weight = projection;
    subject.moe.emplace(MoEParts{
        .projection = weights.projection, .router = Router(weights.router), .banks = banks, .owned = {projection}});
  } else {
    subject.routed.banks = banks;
  }
  return subject;
}

}  // namespace moefuse::cli
