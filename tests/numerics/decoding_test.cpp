// Weights are used exactly as stored, or refused.
#include "reference/numbers.hpp"
#include "support/device_test.hpp"
#include "support/runner.hpp"

namespace moefuse::test {
namespace {

MOEFUSE_DEVICE_SUITE(Decoding);

constexpr int kDepth = 256;
constexpr int kRows = 256;

TensorView bytes_as(DType dtype, TensorView bytes) {
  bytes.dtype = dtype;
  return bytes;
}

// A layer that writes out its down matrices: token (e, i) goes to expert e and makes intermediate channel i one and
// the others zero. NF3 has no zero, so that takes ReLU2 and an `up` that is negative off its diagonal.
class Probe {
 public:
  explicit Probe(const Recipe& recipe, int experts = 1) : experts_(experts) {
    Case c{.banks = {{.recipe = recipe,
                      .experts = experts,
                      .intermediate = kDepth,
                      .activation = {.kind = Activation::Kind::kReLU2}}},
           .tokens = experts * kDepth,
           .top_k = 1,
           .hidden = kRows};
    for (int token = 0; token < c.tokens; ++token) c.ids.push_back(token / kDepth);
    problem_ = make_call(c);
    const Tensor x = zeros(recipe.dtype(), {c.tokens, kRows});
    const Tensor up = tensor_of(DType::kF32, {experts, kDepth, kRows}, {-0.128});
    for (int token = 0; token < c.tokens; ++token) {
      set_element(x, {token, token % kDepth}, 1);
      set_element(up, {token / kDepth, token % kDepth, token % kDepth}, 1);
    }
    problem_.x.values = problem_.keep(x);
    problem_.routes.weights = problem_.keep(tensor_of(DType::kF32, {c.tokens, 1}, {1}));
    problem_.banks[0].weights = {.up = problem_.quantized(up, recipe),
                                 .down = problem_.quantized(zeros(DType::kF32, {experts, kRows, kDepth}), recipe)};
    if (recipe.format == Format::kNVFP4) edit_elements(down().global_scale, [](const Extents&, double) { return 1; });
  }

  [[nodiscard]] const Quantized& down() const { return problem_.banks[0].weights.down; }

  // Random bytes, in which every code meets every scale many times.
  void scramble_codes() const {
    Random random(1);
    edit_elements(bytes_as(DType::kU8, down().data), [&](const Extents&, double) { return random.between(0, 255); });
  }

  [[nodiscard]] ::testing::AssertionResult decodes_exactly(Device device) const {
    const reference::Matrix out = reference::read(Runner(problem_, device).run());
    for (int expert = 0; expert < experts_; ++expert) {
      const reference::Matrix weights = reference::dequantize(down(), expert);
      for (int i = 0; i < kRows * kDepth; ++i) {
        const double actual = out[expert * kDepth + i % kDepth][i / kDepth];
        if (actual == weights.values()[i]) continue;
        return ::testing::AssertionFailure()
               << fmt::format("{}\n  down[{}, {}, {}] is {}, but came out as {}", problem_.description, expert,
                              i / kDepth, i % kDepth, weights.values()[i], actual);
      }
    }
    return ::testing::AssertionSuccess();
  }

  [[nodiscard]] ::testing::AssertionResult is_refused(Device device) const {
    try {
      const Runner runner(problem_, device);
    } catch (const std::invalid_argument&) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure() << problem_.description << " was packed";
  }

 private:
  int experts_;
  Problem problem_;
};

double finite_e4m3(std::int64_t byte) { return byte % 128 == 127 ? 0 : reference::kE4M3.decode(byte % 256); }

TEST_P(Decoding, EveryFinite16BitWeight) {
  for (const Recipe& recipe : recipes_in({Format::kBF16, Format::kF16})) {
    const reference::FloatType& type = recipe.format == Format::kF16 ? reference::kF16 : reference::kBf16;
    const Probe probe(recipe);
    edit_elements(probe.down().data, [&](const Extents& at, double) {
      const double value = type.decode(at[1] * kDepth + at[2]);
      return std::isfinite(value) ? value : 0;
    });
    EXPECT_TRUE(probe.decodes_exactly(device()));
  }
}

TEST_P(Decoding, EveryFp8Code) {
  for (const Recipe& recipe : recipes_in({Format::kFP8})) {
    const Probe probe(recipe);
    edit_elements(probe.down().data, [](const Extents& at, double) { return finite_e4m3(at[1] + at[2]); });
    edit_elements(probe.down().scales, [](const Extents& at, double) {
      return std::ldexp(at[1] % 2 == 0 ? 1 : -1, static_cast<int>(at[1] * 37 + at[2] * 61) % 160 - 80);
    });
    EXPECT_TRUE(probe.decodes_exactly(device()));
  }
}

// Subnormal, zero and negative scales among them.
TEST_P(Decoding, EveryCodeTimesEveryE4m3Scale) {
  for (const Recipe& recipe : recipes_in({Format::kNVFP4, Format::kNF3})) {
    const Probe probe(recipe);
    probe.scramble_codes();
    edit_elements(probe.down().scales, [](const Extents& at, double) { return finite_e4m3(at[1] + 37 * at[2]); });
    EXPECT_TRUE(probe.decodes_exactly(device()));
  }
}

// Byte 0 is 2^-127, not zero. Above byte 252 the largest code overflows BF16.
TEST_P(Decoding, EveryCodeTimesEveryE8m0Scale) {
  for (const Recipe& recipe : recipes_in({Format::kMXFP4})) {
    const Probe probe(recipe);
    probe.scramble_codes();
    edit_elements(bytes_as(DType::kU8, probe.down().scales),
                  [](const Extents& at, double) { return std::min<double>(at[1], 252); });
    EXPECT_TRUE(probe.decodes_exactly(device()));
  }
}

// E4M3 holds an E2M1 value times at most 15 powers of two, so only some of these experts can fold their scales.
TEST_P(Decoding, Mxfp4RowsOfEverySpan) {
  const std::vector<int> spans{5, 10, 11, 12, 13, 14, 15, 16, 40, 126};
  for (const Recipe& recipe : recipes_in({Format::kMXFP4})) {
    const Probe probe(recipe, static_cast<int>(spans.size()));
    probe.scramble_codes();
    edit_elements(bytes_as(DType::kU8, probe.down().scales), [&](const Extents& at, double) {
      const std::int64_t span = spans[at[0]];
      const std::int64_t place = (at[1] + at[2]) % 4;
      return 135 - (place < 2 ? place * span : (at[1] + 3 * at[2]) % span);
    });
    EXPECT_TRUE(probe.decodes_exactly(device()));
  }
}

// The small weights meet large activations, so they carry half of every sum. Expert 0 is left narrow in `down`, and
// expert 1 has only zeros among its small weights, so that exact and folded experts share a call.
TEST_P(Decoding, Mxfp4GateAndUpRowsThatSpanTwentyBinades) {
  const auto in_second_half = [](std::int64_t col) { return col >= 128; };
  for (const Recipe& recipe : recipes_in({Format::kMXFP4})) {
    for (const int tokens : {3, 200}) {
      const Problem problem = make_problem({.banks = {{.recipe = recipe}}, .tokens = tokens, .hidden = 256});
      edit_elements(problem.x.values,
                    [&](const Extents& at, double x) { return in_second_half(at[1]) ? x * 0x1p20 : x; });
      const ExpertWeights& weights = problem.banks[0].weights;
      for (const Quantized& matrix : {*weights.gate, weights.up}) {
        edit_elements(matrix.scales,
                      [&](const Extents& at, double s) { return in_second_half(at[2] * 32) ? s * 0x1p-20 : s; });
        edit_elements(matrix.data, [&](const Extents& at, double pair) {
          return at[0] == 1 && in_second_half(at[2] * 2) ? 0 : pair;
        });
      }
      edit_elements(weights.down.scales,
                    [](const Extents& at, double s) { return at[0] > 1 && at[2] == 1 ? s * 0x1p-20 : s; });
      EXPECT_TRUE(meets_contract(problem, device(), {.more_budgets = {1}}));
    }
  }
}

TEST_P(Decoding, RefusesWeightsThatAreNaN) {
  for (const Recipe& recipe : all_recipes()) {
    const Probe probe(recipe);
    const bool nan_codes = recipe.alignment() == 8;
    poison(writable((nan_codes ? probe.down().data : probe.down().scales).slice(1, kRows - 1, 1).slice(2, 7, 1)));
    EXPECT_TRUE(probe.is_refused(device()));
  }
}

TEST_P(Decoding, RefusesWeightsThatOverflowBf16) {
  for (const Recipe& recipe : recipes_in({Format::kFP8, Format::kMXFP4, Format::kNVFP4})) {
    const Probe probe(recipe);
    const Quantized& down = probe.down();
    set_element(bytes_as(DType::kU8, down.data), {}, 0x77);
    const TensorView& scales = recipe.format == Format::kNVFP4 ? down.global_scale : down.scales;
    edit_elements(scales, [](const Extents&, double) { return 0x1p126; });
    EXPECT_TRUE(probe.is_refused(device()));
  }
}

}  // namespace
}  // namespace moefuse::test
