// Seeded random cases. MOEFUSE_TEST_CASES says how many, and MOEFUSE_TEST_SEED the first one's seed.
#include <cstdlib>

#include "support/device_test.hpp"
#include "support/runner.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(RandomCases);

// These keep a case to a few milliseconds of drawing and checking on many cores.
constexpr int kMostWeights = 1 << 20;  // in one of a bank's matrices, over all experts
constexpr int kMostProducts = 1 << 26;
constexpr int kMostRoutes = 4096;
constexpr int kMostFailures = 10;

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoi(text);
}

class CaseDrawer {
 public:
  explicit CaseDrawer(std::uint64_t seed) : random_(seed), seed_(seed) {}

  Case draw() {
    Case c{.seed = seed_};
    const std::vector<Recipe> recipes = draw_recipes();
    int alignment = 0;
    for (const Recipe& recipe : recipes) alignment = std::max(alignment, recipe.alignment());
    c.hidden = width(alignment, 2304);
    for (const Recipe& recipe : recipes) c.banks.push_back(draw_bank(recipe, c));
    draw_routes(c);
    draw_tensors(c);
    return c;
  }

  RunOptions draw_options() {
    return {.max_sms = random_.pick<int>({0, 0, 0, 1, 2, 3, 17, 1000}), .lend_workspace = random_.chance(0.9)};
  }

 private:
  int log_uniform(int most) { return static_cast<int>(std::pow(most + 1, random_.uniform(0, 1))); }

  // Mostly at or next to a multiple of 64.
  int width(int alignment, int most) {
    if (random_.chance(0.1)) return alignment * random_.between(1, 3);
    const int near = 64 * (1 + log_uniform(std::max(most / 64 - 1, 1)));
    return near + alignment * random_.between(-1, 1);
  }

  template <class T>
  std::optional<T> maybe(double probability, const std::vector<T>& choices) {
    return random_.chance(probability) ? std::optional(random_.pick(choices)) : std::nullopt;
  }

  std::vector<Recipe> draw_recipes() {
    const auto count = random_.pick<std::size_t>({1, 1, 1, 1, 1, 1, 2, 2, 3, 4});
    std::vector<Recipe> recipes;
    while (recipes.size() < count) {
      Recipe recipe = random_.pick(all_recipes());
      if (recipe.has_blocks() && random_.chance(0.2)) recipe.block = random_.pick<BlockShape>({{64, 128}, {128, 256}});
      if (recipes.empty() || recipe.dtype() == recipes[0].dtype()) recipes.push_back(recipe);
    }
    return recipes;
  }

  BankCase draw_bank(const Recipe& recipe, const Case& c) {
    BankCase bank{.recipe = recipe, .intermediate = width(recipe.alignment(), std::min(2304, kMostWeights / c.hidden))};
    if (random_.chance(0.15)) bank.shard_start = recipe.alignment() * random_.between(1, 160 / recipe.alignment());
    const int stored_width = bank.shard_start == 0 ? bank.intermediate : bank.shard_start + bank.intermediate + 64;
    bank.shared = !c.banks.empty() && !c.banks.back().shared && c.banks.size() != 2 && random_.chance(0.5);
    if (bank.shared) {
      bank.experts = 1;
      bank.shared_weights = random_.chance(0.5);
    } else {
      bank.experts = log_uniform(std::clamp(kMostWeights / (c.hidden * stored_width), 1, 400));
      for (const BankCase& other : c.banks) bank.first_expert += other.shared ? 0 : other.experts;
      if (random_.chance(0.2)) bank.first_expert += random_.between(1, 5);
      bank.mapped = random_.chance(0.2);
      bank.weights_on_input = random_.chance(0.1);
    }
    draw_arithmetic(bank);
    draw_storage(bank);
    return bank;
  }

  void draw_arithmetic(BankCase& bank) {
    if (random_.chance(0.5)) bank.activation = random_.pick(all_activations());
    bank.bias = maybe<DType>(0.3, {DType::kF32, DType::kBF16, DType::kF16});
    bank.own_parameters = bank.activation.kind == Activation::Kind::kSwiGLU && random_.chance(0.15);
    bank.power_of_two_scales = bank.recipe.precision == Precision::kFP8 && random_.chance(0.3);
    bank.calibrated = bank.recipe.precision == Precision::kNVFP4 && random_.chance(0.5);
  }

  void draw_storage(BankCase& bank) {
    const Format format = bank.recipe.format;
    // Otherwise the second half of a fused matrix starts where no run of 32 rows stays in one block.
    const bool can_fuse = !bank.recipe.has_blocks() || bank.shard_start != 0 || bank.intermediate % 32 == 0;
    if (bank.activation.gated() && can_fuse) {
      bank.fused = maybe<GateUpOrder>(0.3, {GateUpOrder::kGateFirst, GateUpOrder::kUpFirst, GateUpOrder::kInterleaved});
    }
    if (format == Format::kFP8) bank.scale_type = maybe<DType>(0.3, {DType::kBF16, DType::kF16, DType::kE8M0});
    if (format == Format::kNF3) bank.scale_type = maybe<DType>(0.2, {DType::kF32, DType::kBF16});
    const bool has_signs = format == Format::kFP8 || format == Format::kNVFP4 || format == Format::kNF3;
    bank.signed_scales = has_signs && bank.scale_type != DType::kE8M0 && random_.chance(0.15);
    bank.swizzled = (format == Format::kMXFP4 || format == Format::kNVFP4) && random_.chance(0.2);
    bank.unpacked_codes = format == Format::kNF3 && random_.chance(0.1);
    bank.transposed = random_.chance(0.1);
  }

  // Aims the mean count of an expert at a multiple of 8, or at a handful of tokens.
  void draw_routes(Case& c) {
    int widest = 0;
    for (const BankCase& bank : c.banks) widest = std::max(widest, bank.intermediate);
    c.top_k = random_.chance(0.05) ? random_.between(9, kMaxTopK) : log_uniform(8);
    const int routes = c.banks[0].experts * (8 * random_.between(1, 44) + random_.between(-1, 1));
    const int most_routes = std::min(kMostRoutes, kMostProducts / (c.hidden * widest));
    c.tokens = random_.chance(0.3) ? log_uniform(8) : std::max(std::min(routes, most_routes) / c.top_k, 1);
    c.load = random_.pick<Load>({Load::kEven, Load::kEven, Load::kSkewed, Load::kOneHot});
    c.dead_ids = random_.chance(0.3);
    c.weight_type = maybe<DType>(0.85, {DType::kF32, DType::kF32, DType::kBF16, DType::kF16});
    if (c.weight_type && random_.chance(0.5)) c.id_type = DType::kI64;
  }

  void draw_tensors(Case& c) {
    const Precision precision = c.banks[0].recipe.precision;
    const bool takes_e4m3 = precision == Precision::kFP8 || precision == Precision::kMXFP8;
    c.quantized_input = takes_e4m3 && c.banks.size() == 1 && c.hidden % 16 == 0 && random_.chance(0.3);
    const int step = c.quantized_input ? 16 : 8;
    if (random_.chance(0.1)) c.cols = std::max(c.hidden - step * random_.between(1, 9), step);
    if (random_.chance(0.3)) c.scale = 2.5F;
    c.add = maybe<DType>(0.3, {DType::kF32, DType::kBF16, DType::kF16});
    if (random_.chance(0.1) && !c.quantized_input) {
      c.in_place = InPlace::kOverX;
    } else if (random_.chance(0.4) && (c.add == DType::kF32 || c.add == c.banks[0].recipe.dtype())) {
      c.in_place = InPlace::kOverAdd;
    } else {
      c.f32_out = random_.chance(0.2);
    }
    c.strided = random_.chance(0.4);
    c.batch_invariant = random_.chance(0.2);
  }

  Random random_;
  std::uint64_t seed_;
};

TEST_P(RandomCases, MeetTheContract) {
  const int first = setting("MOEFUSE_TEST_SEED", 1);
  const int count = setting("MOEFUSE_TEST_CASES", 100);
  int failures = 0;
  for (int seed = first; seed < first + count && failures < kMostFailures; ++seed) {
    CaseDrawer drawer(seed);
    const Case c = drawer.draw();
    const ::testing::AssertionResult verdict = meets_contract(c, device(), drawer.draw_options());
    EXPECT_TRUE(verdict);
    failures += verdict ? 0 : 1;
  }
}

}  // namespace
}  // namespace moefuse::test
