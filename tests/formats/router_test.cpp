// Logits and routing, against the float64 oracle and a real model.
#include "moefuse/router.hpp"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <numeric>

#include "backend/backend.hpp"
#include "formats/helpers.hpp"
#include "reference/reference.hpp"
#include "support/data_folder.hpp"
#include "support/device_test.hpp"

namespace moefuse::test::formats_suite {
namespace {

MOEFUSE_DEVICE_SUITE(RouterLogits);
MOEFUSE_DEVICE_SUITE(RouterChoice);

using Ids = std::vector<std::int32_t>;

Tensor logits_of(const TensorView& x, const Projection& projection) {
  const Shape shape = {x.shape[0], projection.weight.shape[0]};
  Tensor logits = tensor_of(Floats(x.shape[0] * projection.weight.shape[0], NAN), DType::kF32, shape, x.device);
  router_logits(x, projection, logits);
  return logits;
}

// The logits have deviation 1. Tensor cores truncate their FP32 sums, so past some length the error grows with H.
void expect_near_oracle(const TensorView& x, const Projection& projection, const Tensor& logits) {
  const reference::Sample sample = reference::spread_sample(x.shape[0], 12);
  const reference::Matrix expected = reference::router_logits(x, projection, sample);
  const reference::Matrix actual = reference::read(logits, sample);
  for (std::size_t i = 0; i < expected.values().size(); ++i) {
    ASSERT_NEAR(actual.values()[i], expected.values()[i], 1e-5 * std::max<std::int64_t>(x.shape[1] / 8192, 1)) << i;
  }
}

// From one token to enough for every tile size that the device has.
std::vector<int> batch_sizes(Device device) {
  if (device.is_cuda()) return {1, 5, 9, 33, 100, 130, 500, 700, 2000, 4100, 8300};
  return {1, 5, 33, 100};
}

TEST_P(RouterLogits, AreRightAndTheSameInEveryBatch) {
  constexpr int kExperts = 251;
  constexpr int kHidden = 1096;
  const std::vector<int> sizes = batch_sizes(device());
  const Tensor bias = normal(DType::kF32, {kExperts}, device(), 1);
  for (const DType x_type : {DType::kBF16, DType::kF16}) {
    // Both operands are cut from wider tensors, whose other columns must not count.
    const Tensor wide_x = normal(x_type, {sizes.back(), kHidden + 24}, device(), 2);
    const TensorView x = wide_x.view().slice(1, 8, kHidden);
    for (const DType weight_type : {x_type, DType::kF32}) {
      SCOPED_TRACE(std::string(to_string(x_type)) + " by " + std::string(to_string(weight_type)));
      const Tensor weight = normal(weight_type, {kExperts, kHidden + 8}, device(), 3, 1 / std::sqrt(float{kHidden}));
      const Projection projection{.weight = weight.view().slice(1, 0, kHidden), .bias = bias};
      const Tensor all = logits_of(x, projection);
      expect_near_oracle(x, projection, all);
      for (const int tokens : sizes) {
        const int first = sizes.back() - tokens;
        EXPECT_TRUE(values_of<std::uint32_t>(logits_of(x.slice(0, first, tokens), projection)) ==
                    values_of<std::uint32_t>(all.view().slice(0, first, tokens)))
            << tokens << " tokens";
      }
    }
  }
}

TEST_P(RouterLogits, HandleTheSmallestAndLargestShapes) {
  const int many = device().is_cuda() ? 1100 : 17;
  for (const auto& [experts, hidden] : {std::pair(1, 8), {2048, 72}, {8, 32768}, {256, 7168}}) {
    const Tensor weight =
        normal(DType::kBF16, {experts, hidden}, device(), 4, 1 / std::sqrt(static_cast<float>(hidden)));
    for (const int tokens : {1, many}) {
      SCOPED_TRACE(::testing::Message() << tokens << " x " << experts << " x " << hidden);
      const Tensor x = normal(DType::kBF16, {tokens, hidden}, device(), 5);
      expect_near_oracle(x, {.weight = weight}, logits_of(x, {.weight = weight}));
    }
  }
}

TEST_P(RouterLogits, KeepEveryBitThatMattersInF32Weights) {
  const Tensor weight = normal(DType::kF32, {64, 8}, device(), 6);
  const Tensor x = convert(tensor_of<float>({0, 0, 0, 0, 0, 1, 0, 0}, DType::kF32, {1, 8}, device()), DType::kBF16);
  const Floats logits = values_of<float>(logits_of(x, {.weight = weight}));
  const Floats column = values_of<float>(weight.view().slice(1, 5, 1));
  for (std::size_t e = 0; e < column.size(); ++e) EXPECT_FLOAT_EQ(logits[e], column[e]);
}

TEST_P(RouterLogits, TreatTheSharedGateAsOneMoreRow) {
  constexpr int kExperts = 256;
  constexpr int kHidden = 128;
  const Tensor rows = normal(DType::kBF16, {1 + kExperts, kHidden}, device(), 7, 0.1F);
  const TensorView weight = rows.view().slice(0, 1, kExperts);
  for (const int tokens : batch_sizes(device())) {
    const Tensor x = normal(DType::kBF16, {tokens, kHidden}, device(), 8);
    const Tensor logits(DType::kF32, {tokens, kExperts}, device());
    const Tensor gates(DType::kF32, {tokens}, device());
    backend::router_on(device()).logits({.tokens = tokens,
                                         .experts = kExperts,
                                         .hidden = kHidden,
                                         .x = {.data = x.view().data, .stride = kHidden},
                                         .weight = {.data = weight.data, .stride = kHidden},
                                         .logits = static_cast<float*>(logits.view().data),
                                         .shared_gate = rows.view().data,
                                         .shared_weights = static_cast<float*>(gates.view().data)},
                                        {.device = device()});
    const Tensor together = logits_of(x, {.weight = rows});
    EXPECT_TRUE(values_of<float>(logits) == values_of<float>(together.view().slice(1, 1, kExperts))) << tokens;
    const Floats gate_logits = values_of<float>(together.view().slice(1, 0, 1));
    const Floats actual = values_of<float>(gates);
    for (int t = 0; t < tokens; ++t) ASSERT_NEAR(actual[t], 1 / (1 + std::exp(-double{gate_logits[t]})), 5e-7) << t;
  }
}

struct Routed {
  Ids ids;
  Floats weights;
};

Routed route(const Router& router, const TensorView& logits, const TensorView& token_ids = {}) {
  const Tensor ids(DType::kI32, {logits.shape[0], router.config().top_k}, logits.device);
  const Tensor weights(DType::kF32, ids.view().sizes(), logits.device);
  router.route(logits, {.ids = ids, .weights = weights}, token_ids);
  return {.ids = values_of<std::int32_t>(ids), .weights = values_of<float>(weights)};
}

// Near ties may fall either way, in the order of the slots too.
void expect_oracles_choice(const Router& router, const TensorView& logits, const TensorView& token_ids = {}) {
  const int top_k = router.config().top_k;
  const Routed actual = route(router, logits, token_ids);
  const auto expected = reference::route(reference::read(logits), router.config(), router.tables(), token_ids);
  int compared = 0;
  for (int token = 0; token < logits.shape[0]; ++token) {
    if (expected.margins[token] < 1e-6) continue;
    ++compared;
    const auto ids = std::span(actual.ids).subspan(token * top_k, top_k);
    for (int slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
      const auto found = std::ranges::find(ids, expected.ids.values<std::int32_t>()[slot]);
      ASSERT_NE(found, ids.end()) << "token " << token;
      const float weight = expected.weights.values<float>()[slot];
      ASSERT_NEAR(actual.weights[(token * top_k) + (found - ids.begin())], weight, 3e-6 * std::abs(weight));
    }
  }
  EXPECT_GT(compared, logits.shape[0] * 3 / 4);
}

TEST_P(RouterChoice, MatchesTheOracle) {
  struct Case {
    int experts;
    RouterConfig config;
    bool biased = false;
  };
  constexpr auto kSigmoid = Scoring::kSigmoid;
  const std::vector<Case> cases{
      {64, {.top_k = 8, .normalize = false}},
      {512, {.top_k = 10}},
      {256, {.top_k = 8, .scoring = kSigmoid, .groups = 8, .top_groups = 4, .scale = 2.5F}, true},
      {896, {.top_k = 16, .scoring = kSigmoid}, true},
      {384, {.top_k = 6, .scoring = Scoring::kSqrtSoftplus, .scale = 1.5F}, true},
      {16, {.top_k = 1, .scoring = kSigmoid, .normalize = false}},
      {160, {.top_k = 6, .groups = 8, .top_groups = 3}},
      {33, {.top_k = 5, .groups = 11, .top_groups = 2}, true},
      {2048, {.top_k = 32, .scoring = kSigmoid, .groups = 1024, .top_groups = 40}, true},
      {2040, {.top_k = 32, .scoring = Scoring::kSqrtSoftplus, .groups = 17, .top_groups = 1}, true},
      {128, {.top_k = 8, .groups = 32, .top_groups = 2, .normalize = false}},
      {2047, {.top_k = 32}},
      {32, {.top_k = 32}},
      {1, {.top_k = 1}},
  };
  for (const auto& [experts, config, biased] : cases) {
    SCOPED_TRACE(experts);
    const Tensor bias = biased ? normal(DType::kF32, {experts}, device(), 1, 0.1F) : Tensor();
    const Tensor logits = normal(DType::kF32, {37, experts}, device(), 2, 2);
    expect_oracles_choice(Router(config, {.bias = bias}), logits);
  }
}

TEST_P(RouterChoice, ReadsAnyLogitsAndScalesEachExpert) {
  const Tensor bias = normal(DType::kF32, {40}, device(), 3, 0.1F);
  const Tensor expert_scale = normal(DType::kF32, {40}, device(), 4);
  const Router router({.top_k = 4, .scoring = Scoring::kSigmoid}, {.bias = bias, .expert_scale = expert_scale});
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    expect_oracles_choice(router, normal(dtype, {40, 21}, device(), 5).view().transposed(0, 1));
  }
}

TEST_P(RouterChoice, TiesGoToTheLowerExpertAndGroup) {
  Floats values(300);
  for (std::size_t e = 0; e < values.size(); e += 2) values[e] = -0.0F;
  values[40] = values[290] = 1;
  const Tensor logits = tensor_of(values, DType::kF32, {1, 300}, device());
  EXPECT_EQ(route(Router({.top_k = 5}), logits).ids, (Ids{40, 290, 0, 1, 2}));
  EXPECT_EQ(route(Router({.top_k = 3, .groups = 10, .top_groups = 1}), logits).ids, (Ids{40, 30, 31}));
}

TEST_P(RouterChoice, EqualLogitsChooseTheFirstExperts) {
  for (const int experts : {32, 257, 512, kMaxExperts}) {
    const Tensor logits = tensor_of(Floats(experts), DType::kF32, {1, experts}, device());
    Ids first(kMaxTopK);
    std::iota(first.begin(), first.end(), 0);
    EXPECT_EQ(route(Router({.top_k = kMaxTopK}), logits).ids, first) << experts;
  }
}

TEST_P(RouterChoice, IsTheSameInEveryBatch) {
  constexpr int kTokens = 1100;
  const Tensor logits = normal(DType::kF32, {kTokens, 64}, device(), 9);
  const Router router({.top_k = 8, .normalize = false});
  const Routed all = route(router, logits);
  for (const int tokens : {1, 9, 600}) {
    const Routed last = route(router, logits.view().slice(0, kTokens - tokens, tokens));
    EXPECT_TRUE(std::equal(last.ids.rbegin(), last.ids.rend(), all.ids.rbegin())) << tokens;
    EXPECT_TRUE(std::equal(last.weights.rbegin(), last.weights.rend(), all.weights.rbegin())) << tokens;
  }
}

TEST_P(RouterChoice, DroppedGroupsLoseEvenToNegativeScores) {
  const Tensor logits = tensor_of(Floats(6), DType::kF32, {1, 6}, device());
  const Tensor bias = tensor_of<float>({-1, -9, -4, -3, -8, -8}, DType::kF32, {6}, device());
  const Router router({.top_k = 2, .scoring = Scoring::kSigmoid, .groups = 3, .top_groups = 1}, {.bias = bias});
  EXPECT_EQ(route(router, logits).ids, (Ids{3, 2}));
}

TEST_P(RouterChoice, ExtremeLogitsGiveFiniteWeights) {
  const Tensor logits =
      tensor_of<float>({30, 900, -INFINITY, 100, -200, -300, -400, -500}, DType::kF32, {2, 4}, device());
  for (const Scoring scoring : {Scoring::kSoftmax, Scoring::kSigmoid, Scoring::kSqrtSoftplus}) {
    const Routed routed = route(Router({.top_k = 2, .scoring = scoring}), logits);
    EXPECT_EQ(routed.ids, (Ids{1, 3, 0, 1}));
    EXPECT_FLOAT_EQ(routed.weights[0], scoring == Scoring::kSoftmax ? 1 : scoring == Scoring::kSigmoid ? 0.5F : 0.75F);
    for (const float weight : routed.weights) EXPECT_TRUE(std::isfinite(weight));
  }
}

TEST_P(RouterChoice, ANanRowShowsInItsOwnWeightsAlone) {
  constexpr int kExperts = 64;
  const Tensor bias = normal(DType::kF32, {kExperts}, device(), 6);
  const Tensor clean = normal(DType::kF32, {3, kExperts}, device(), 7);
  Floats values = values_of<float>(clean);
  std::fill_n(values.begin() + kExperts, kExperts, NAN);
  const Tensor poisoned = tensor_of(values, DType::kF32, {3, kExperts}, device());
  for (const Router& router :
       {Router({.top_k = 2}),
        Router({.top_k = 2, .scoring = Scoring::kSigmoid, .groups = 4, .top_groups = 2}, {.bias = bias})}) {
    const Routed before = route(router, clean);
    const Routed after = route(router, poisoned);
    for (const int slot : {0, 1, 4, 5}) {
      EXPECT_EQ(after.ids[slot], before.ids[slot]);
      EXPECT_EQ(after.weights[slot], before.weights[slot]);
    }
    EXPECT_EQ((Ids{after.ids[2], after.ids[3]}), (Ids{0, 1}));
    EXPECT_TRUE(std::isnan(after.weights[2]));
  }
}

TEST_P(RouterChoice, AHashTableFixesTheChoice) {
  const Tensor table = tensor_of<std::int64_t>({3, 1, 2, 2, 7, 0, 1LL << 32, -5}, DType::kI64, {4, 2}, device());
  const Tensor token_ids = tensor_of<std::int32_t>({0, 1, 2, 3, 4, -1}, DType::kI32, {6}, device());
  const Tensor logits = normal(DType::kF32, {6, 4}, device(), 8);
  const Router router({.top_k = 2, .scoring = Scoring::kSqrtSoftplus}, {.hash_table = table});
  EXPECT_EQ(route(router, logits, token_ids).ids, (Ids{3, 1, 2, 2, -1, 0, -1, -1, -1, -1, -1, -1}));
  expect_oracles_choice(router, logits, token_ids);
}

TEST_P(RouterChoice, ReproducesDeepSeekV4) {
  const auto folder = find_data("deepseek-v4-router");
  if (!folder) GTEST_SKIP() << "the DeepSeek-V4 routers are not in the data folder";
  const auto load = [&](const std::string& name, DType dtype, Shape shape) {
    const Tensor host(dtype, shape);
    std::ifstream file(*folder / (name + ".bin"), std::ios::binary);
    EXPECT_TRUE(file.read(host.values<char>().data(), std::ssize(host.values<char>()))) << name;
    return copy_to(host, device());
  };
  const Tensor x = load("input.bf16", DType::kBF16, {1, 4096});
  const Tensor token_ids = tensor_of<std::int32_t>({0}, DType::kI32, {1}, device());
  const auto expect_published = [&](const std::string& layer, const std::string& kind, const RouterTables& tables) {
    const Tensor weight = load(layer + "-gate-weight.bf16", DType::kBF16, {256, 4096});
    const Router router({.top_k = 6, .scoring = Scoring::kSqrtSoftplus, .scale = 1.5F}, tables);
    const Routed routed = route(router, logits_of(x, {.weight = weight}), token_ids);
    EXPECT_EQ(routed.ids, values_of<std::int32_t>(load(kind + "-ids.u32", DType::kI32, {6})));
    const Floats weights = values_of<float>(load(kind + "-weights.f32", DType::kF32, {6}));
    for (int slot = 0; slot < 6; ++slot) EXPECT_NEAR(routed.weights[slot], weights[slot], 1e-6);
  };
  expect_published("layer3", "learned", {.bias = load("layer3-gate-bias.f32", DType::kF32, {256})});
  expect_published("layer0", "hash", {.hash_table = load("layer0-tid2eid-token4242.i64", DType::kI64, {1, 6})});
}

}  // namespace
}  // namespace moefuse::test::formats_suite
