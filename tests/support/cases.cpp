#include "support/cases.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <string_view>
#include <utility>

namespace moefuse::test {
namespace {

using Kind = Activation::Kind;

template <class Enum>
std::string_view name_of(Enum value, const std::vector<std::string_view>& names) {
  return names[static_cast<std::size_t>(value)];
}

class Words {
 public:
  explicit Words(std::string start) : text_(std::move(start)) {}

  void flag(std::string_view word, bool on) { text_ += on ? fmt::format(" {}", word) : ""; }
  template <class T>
  void value(std::string_view name, T value, T unless) {
    flag(fmt::format("{}={}", name, value), value != unless);
  }
  void type(std::string_view name, std::optional<DType> dtype) {
    if (dtype) flag(fmt::format("{}={}", name, to_string(*dtype)), true);
  }
  template <class Enum>
  void choice(Enum value, const std::vector<std::string_view>& names) {
    flag(name_of(value, names), value != Enum{});
  }
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
};

std::string describe(const BankCase& bank) {
  Words words(fmt::format("{} E={} I={}", bank.recipe.name(), bank.experts, bank.intermediate));
  words.choice(bank.activation.kind, {"swiglu", "swiglu_step", "geglu", "geglu_tanh", "situ", "relu2"});
  words.value("alpha", bank.activation.alpha, 1.0F);
  words.value("beta", bank.activation.beta, 0.0F);
  words.value("limit", bank.activation.limit, kNoLimit);
  words.type("bias", bank.bias);
  words.flag("own_parameters", bank.own_parameters);
  words.flag("power_of_two_scales", bank.power_of_two_scales);
  words.flag("calibrated", bank.calibrated);
  words.flag("weights_on_input", bank.weights_on_input);
  words.value("shard_start", bank.shard_start, 0);
  if (bank.fused) words.flag(name_of(*bank.fused, {"gate_first", "up_first", "interleaved"}), true);
  words.type("scales", bank.scale_type);
  words.flag("signed_scales", bank.signed_scales);
  words.flag("swizzled", bank.swizzled);
  words.flag("unpacked_codes", bank.unpacked_codes);
  words.flag("transposed", bank.transposed);
  words.value("first_expert", bank.first_expert, 0);
  words.flag("mapped", bank.mapped);
  words.flag("shared", bank.shared);
  words.flag("shared_weights", bank.shared_weights);
  return words.text();
}

}  // namespace

int Recipe::alignment() const {
  if (format == Format::kMXFP4 || format == Format::kNF3) return 32;
  return format == Format::kNVFP4 ? 16 : 8;
}

std::string Recipe::name() const {
  std::string blocks;
  if (format == Format::kFP8) blocks = has_blocks() ? fmt::format("({}x{})", block.rows, block.cols) : "(channel)";
  return fmt::format("{}{} x {}", to_string(format), blocks, to_string(precision));
}

const std::vector<Recipe>& all_recipes() {
  static const std::vector<Recipe> kRecipes{{Format::kBF16, Precision::kBF16},
                                            {Format::kF16, Precision::kF16},
                                            {Format::kFP8, Precision::kFP8},
                                            {Format::kFP8, Precision::kBF16},
                                            {Format::kFP8, Precision::kFP8, BlockShape::per_channel()},
                                            {Format::kFP8, Precision::kBF16, BlockShape::per_channel()},
                                            {Format::kMXFP4, Precision::kBF16},
                                            {Format::kMXFP4, Precision::kFP8},
                                            {Format::kMXFP4, Precision::kMXFP8},
                                            {Format::kNVFP4, Precision::kBF16},
                                            {Format::kNVFP4, Precision::kNVFP4},
                                            {Format::kNF3, Precision::kBF16}};
  return kRecipes;
}

std::vector<Recipe> recipes_in(const std::vector<Format>& formats) {
  std::vector<Recipe> recipes = all_recipes();
  std::erase_if(recipes, [&](const Recipe& recipe) { return std::ranges::count(formats, recipe.format) == 0; });
  return recipes;
}

std::vector<Recipe> default_recipes() {
  std::vector<Recipe> recipes = all_recipes();
  std::erase_if(recipes, [](const Recipe& recipe) {
    return recipe.precision != default_precision(recipe.format) || recipe.block != BlockShape{};
  });
  return recipes;
}

const std::vector<Activation>& all_activations() {
  static const std::vector<Activation> kActivations{{},
                                                    {.limit = 1},
                                                    {.alpha = 1.702F, .beta = 1, .limit = 1.5F},
                                                    {.kind = Kind::kSwiGLUStep, .limit = 0.75F},
                                                    {.kind = Kind::kGeGLU},
                                                    {.kind = Kind::kGeGLUTanh},
                                                    {.kind = Kind::kSiTU, .alpha = 4, .beta = 25},
                                                    {.kind = Kind::kSiTU, .alpha = 1.5F, .beta = 1},
                                                    {.kind = Kind::kSiTU, .alpha = 2},
                                                    {.kind = Kind::kReLU2}};
  return kActivations;
}

void Case::give_counts(const std::vector<int>& counts) {
  ids.clear();
  for (int expert = 0; expert < std::ssize(counts); ++expert) ids.insert(ids.end(), counts[expert], expert);
  Random random(seed);
  for (int i = 1; i < std::ssize(ids); ++i) std::swap(ids[i], ids[random.between(0, i)]);
  tokens = static_cast<int>(ids.size());
  top_k = 1;
}

std::string describe(const Case& c) {
  Words words(fmt::format("T={} k={} H={}", c.tokens, c.top_k, c.hidden));
  for (const BankCase& bank : c.banks) words.flag("[" + describe(bank) + "]", true);
  words.value("cols", c.cols, 0);
  words.choice(c.data, {"gaussian", "outliers", "same_signed"});
  words.flag("outlier_weights", c.outlier_weights);
  words.flag("quantized_input", c.quantized_input);
  words.choice(c.load, {"even", "skewed", "one_hot"});
  words.flag("dead_ids", c.dead_ids);
  words.flag("ids=i64", c.id_type == DType::kI64);
  words.flag("packed_ids", !c.weight_type);
  if (c.weight_type != DType::kF32) words.type("weights", c.weight_type);
  words.value("scale", c.scale, 1.0F);
  words.type("add", c.add);
  words.flag("f32_out", c.f32_out);
  words.choice(c.in_place, {"apart", "out=x", "out=add"});
  words.flag("strided", c.strided);
  words.flag("batch_invariant", c.batch_invariant);
  return fmt::format("{} seed={}", words.text(), c.seed);
}

}  // namespace moefuse::test
