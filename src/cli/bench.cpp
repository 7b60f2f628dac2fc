#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "cli/commands.hpp"
#include "cli/report.hpp"

namespace moefuse::cli {
namespace {

constexpr int kMostDefaultCpuTokens = 128;

template <class T>
std::vector<T> or_default(const std::vector<T>& given, const T& fallback) {
  return given.empty() ? std::vector{fallback} : given;
}

// An empty list admits everything.
template <class T, class Value, class Key = std::identity>
bool admits(const std::vector<T>& list, const Value& value, Key key = {}) {
  return list.empty() || std::ranges::find(list, value, key) != list.end();
}

std::vector<Variant> filter_standard(const BenchOptions& options) {
  std::vector<Variant> variants = standard_variants();
  std::erase_if(variants, [&](const Variant& variant) {
    return !admits(options.shapes, variant.shape.name, &Shape::name) || !admits(options.formats, variant.format) ||
           !admits(options.precisions, variant.precision);
  });
  if (variants.empty()) {
    throw std::invalid_argument("no standard workload has that --shape, --format and --precision; drop --standard");
  }
  return variants;
}

std::vector<Variant> combine_lists(const BenchOptions& options) {
  std::vector<Variant> variants;
  for (const Shape& shape : or_default(options.shapes, parse_shape("qwen3-30b"))) {
    for (const Format format : or_default(options.formats, Format::kNVFP4)) {
      for (const Precision precision : or_default(options.precisions, default_precision(format))) {
        variants.push_back({shape, format, precision});
      }
    }
  }
  return variants;
}

// Lists may well combine into some pairs that do not exist, such as nvfp4 with fp8.
std::vector<Variant> supported_variants(const BenchOptions& options) {
  std::vector<Variant> variants = options.standard ? filter_standard(options) : combine_lists(options);
  std::erase_if(variants, [&](const Variant& variant) {
    const std::optional<std::string> reason = why_unsupported(variant, options.subject);
    if (reason) fmt::print(stderr, "Skipping {} in {}: {}\n", variant.shape.name, to_string(variant.format), *reason);
    return reason.has_value();
  });
  if (variants.empty()) throw std::invalid_argument("none of these layers is supported");
  return variants;
}

std::vector<int> token_counts(const BenchOptions& options) {
  if (!options.tokens.empty()) return options.tokens;
  std::vector<int> counts(kStandardTokens.begin(), kStandardTokens.end());
  if (!options.standard && !options.subject.device.is_cuda()) {
    std::erase_if(counts, [](int tokens) { return tokens > kMostDefaultCpuTokens; });
  }
  return counts;
}

void refuse_idle_options(const BenchOptions& options) {
  const SubjectOptions& subject = options.subject;
  if (options.workload.capacity > 0 && subject.entry != Entry::kGrouped) {
    throw std::invalid_argument("--capacity needs --entry grouped");
  }
  const bool describes_moe =
      subject.shared_width || subject.router.groups > 1 || subject.router.scoring != Scoring::kSoftmax;
  if (describes_moe && subject.entry != Entry::kMoE) {
    throw std::invalid_argument("--shared-width, --scoring and --groups need --entry moe");
  }
}

}  // namespace

void bench(const BenchOptions& options) {
  refuse_idle_options(options);
  Report report(options.subject.device, options.json);
  const auto measure_cells = [&](const Subject& subject) {
    for (const int tokens : token_counts(options)) {
      report.add(subject, measure(subject, tokens, options.workload, options.check_rows));
    }
  };

  if (options.checkpoint.empty()) {
    for (const Variant& variant : supported_variants(options)) {
      measure_cells(random_subject(variant, options.subject, options.check_rows > 0));
    }
  } else {
    const Checkpoint checkpoint(options.checkpoint);
    const std::vector<LayerInfo>& layers = checkpoint.info().layers;
    const int layer = options.layer.value_or(layers.empty() ? 0 : layers.front().index);
    if (options.precisions.empty()) measure_cells(load_subject(checkpoint, layer, std::nullopt, options.subject));
    for (const Precision precision : options.precisions) {
      measure_cells(load_subject(checkpoint, layer, precision, options.subject));
    }
  }
  report.finish();
}

}  // namespace moefuse::cli
