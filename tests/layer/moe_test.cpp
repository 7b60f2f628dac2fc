// The router's arguments, and whole layers.
#include "moefuse/moe.hpp"

#include <limits>

#include "layer/small_layer.hpp"
#include "support/device_test.hpp"

namespace moefuse::test::layer {
namespace {

TEST(RouterArguments, RefusesBadConfigurations) {
  const auto refuses = [](std::string_view message, const RouterConfig& config, const RouterTables& tables = {}) {
    expect_refusal(message, [&] { Router(config, tables); });
  };
  Pool pool(Device::cpu());
  refuses("top_k is 0, but must be from 1 to 32", {});
  refuses("groups is 0", {.top_k = 2, .groups = 0});
  refuses("top_groups is 5, but must be from 1 to 4", {.top_k = 2, .groups = 4, .top_groups = 5});
  refuses("scale is inf", {.top_k = 2, .scale = std::numeric_limits<float>::infinity()});
  refuses("9 is no scoring", {.top_k = 2, .scoring = Scoring{9}});
  refuses("bias has type BF16, but must be F32", {.top_k = 2}, {.bias = pool.normal(DType::kBF16, {8})});
  refuses("hash_table has shape [9, 3], but must be [vocabulary, top_k = 2]", {.top_k = 2},
          {.hash_table = pool.indices({9, 3}, 8)});
  refuses("the vocabulary of hash_table is 0", {.top_k = 2}, {.hash_table = pool.indices({0, 2}, 8)});
  expect_refusal("must be softmax, sigmoid or sqrt_softplus", [] { parse_scoring("tanh"); });
  EXPECT_EQ(parse_scoring(to_string(Scoring::kSqrtSoftplus)), Scoring::kSqrtSoftplus);
}

MOEFUSE_DEVICE_SUITE(RouterCall);

TEST_P(RouterCall, RefusesOperandsThatDoNotFit) {
  Pool pool(device());
  const MutableView logits = pool.normal(DType::kF32, {3, 8});
  const RouterOutput out{pool.empty(DType::kI32, {3, 2}), pool.empty(DType::kF32, {3, 2})};
  const MutableView bias = pool.normal(DType::kF32, {8});
  const Router plain({.top_k = 2});
  const Router hashed({.top_k = 2}, {.hash_table = pool.indices({9, 2}, 8)});
  const auto refuses = [&](std::string_view message, const Router& router) {
    expect_refusal(message, [&] { router.route(logits, out); });
  };
  refuses("8 experts do not form 3 equal groups", Router({.top_k = 2, .groups = 3}));
  refuses("top_k is 3, but only 2 experts compete", Router({.top_k = 3, .groups = 4}));
  refuses("each group has one expert", Router({.top_k = 2, .groups = 8, .top_groups = 4}, {.bias = bias}));
  refuses("bias has shape [4], but must be [E = 8]", Router({.top_k = 2}, {.bias = bias.slice(0, 0, 4)}));
  refuses("expert_scale is on", Router({.top_k = 2}, {.expert_scale = elsewhere(bias)}));
  refuses("ids has shape [3, 2], but must be [T = 3, top_k = 1]", Router({.top_k = 1}));
  refuses("token_ids are missing", hashed);
  expect_refusal("token_ids has shape [2]", [&] { hashed.route(logits, out, pool.ints({0, 1})); });
  expect_refusal("the number of experts is 4096", [&] { plain.route(reshaped(logits, {3, 4096}), out); });
  expect_refusal("weights overlaps ids", [&] { plain.route(logits, {out.ids, retyped(out.ids, DType::kF32)}); });
  expect_refusal("weights overlaps logits", [&] { plain.route(logits, {out.ids, reshaped(logits, {3, 2})}); });

  plain.route(logits, out);
  EXPECT_TRUE(bytes_of(out.ids) == bytes_of(reference::route(reference::read(logits), plain.config()).ids));
}

TEST_P(RouterCall, RefusesProjectionsThatDoNotFit) {
  Pool pool(device());
  const MutableView x = pool.normal(DType::kBF16, {3, 64});
  const MutableView weight = pool.normal(DType::kBF16, {8, 64});
  const MutableView logits = pool.empty(DType::kF32, {3, 8});
  const auto refuses = [&](std::string_view message, const Projection& projection) {
    expect_refusal(message, [&] { router_logits(x, projection, logits); });
  };
  refuses("x has shape [3, 64], but must be [T, H = 32]", {weight.slice(1, 0, 32)});
  refuses("the hidden size is 60, but must be a multiple of 8", {weight.slice(1, 0, 60)});
  refuses("x has type BF16, but must be F16", {retyped(weight, DType::kF16)});
  refuses("logits has shape [3, 8], but must be [T = 3, E = 4]", {weight.slice(0, 0, 4)});
  refuses("projection.bias has shape [7]", {weight, pool.normal(DType::kF32, {7})});
  refuses("logits overlaps projection.bias", {weight, reshaped(logits, {8})});

  router_logits(x, {weight}, logits);
  EXPECT_TRUE(agrees(logits, {.values = reference::router_logits(x, {weight})}));
}

// Eight experts, of which this rank holds ids 2 to 5, and a gated shared expert.
struct Rank {
  explicit Rank(Device device, int hidden = 128, int intermediate = 128)
      : pool(device),
        routed{.weights = pool.experts(Format::kNVFP4, 4, hidden, intermediate), .placement = {.first_expert = 2}},
        shared{.weights = pool.experts(Format::kBF16, 1, hidden, intermediate),
               .shared = true,
               .shared_gate = pool.normal(DType::kBF16, {1, hidden}, 0.1F)},
        projection{.weight = pool.normal(DType::kBF16, {8, hidden}, 0.1F), .bias = pool.normal(DType::kF32, {8})} {}

  [[nodiscard]] MoEParts parts(const std::vector<reference::Bank>& banks) const {
    MoEParts result{.projection = projection, .router = router, .shared_gate = shared.shared_gate};
    for (const reference::Bank& bank : banks) {
      result.banks.push_back({.experts = Experts(bank.weights), .placement = bank.placement, .shared = bank.shared});
    }
    return result;
  }

  // Runs in place, on a workspace at an odd address.
  ::testing::AssertionResult works(const std::vector<reference::Bank>& banks, int tokens,
                                   const TensorView& token_ids = {}) {
    const MoE layer(parts(banks));
    const MutableView x = pool.normal(DType::kBF16, {tokens, layer.hidden()});
    const MutableView add = pool.normal(DType::kF32, {tokens, layer.hidden()}, 0.1F);
    const reference::Sample sample = reference::spread_sample(tokens, 100);
    const reference::Routing routing =
        reference::route(reference::router_logits(x, projection), router.config(), router.tables(), token_ids);
    const reference::Expected expected =
        reference::forward(banks, {x}, routing.routes(), {.scale = 2, .add = add, .sample = sample});
    const MutableView workspace =
        pool.empty(DType::kU8, {static_cast<std::int64_t>(layer.workspace_bytes(tokens)) + 1});
    layer.forward(x, x,
                  {.scale = 2, .add = add, .launch = {.workspace = workspace.slice(0, 1, workspace.shape[0] - 1)}},
                  token_ids);
    return agrees(x, expected, sample);
  }

  Pool pool;
  reference::Bank routed;
  reference::Bank shared;
  Projection projection;
  Router router{{.top_k = 3}};
};

MOEFUSE_DEVICE_SUITE(WholeLayer);

TEST_P(WholeLayer, RunsWhicheverBanksARankHolds) {
  Rank rank(device());
  for (const int tokens : {1, 40}) {
    EXPECT_TRUE(rank.works({rank.shared, rank.routed}, tokens));
    EXPECT_TRUE(rank.works({rank.routed}, tokens));
    EXPECT_TRUE(rank.works({rank.shared}, tokens));
    EXPECT_TRUE(rank.works({}, tokens));
  }
}

TEST_P(WholeLayer, WritesZerosWithoutExperts) {
  Rank rank(device());
  rank.projection.weight = rank.pool.normal(DType::kF32, {8, 128});
  const MoE layer({.projection = rank.projection, .router = rank.router});
  const MutableView x = rank.pool.normal(DType::kF16, {3, 128});
  layer.forward(x, x);
  EXPECT_TRUE(agrees(x, {.values = reference::Matrix(3, 128)}));
  const MutableView none = MutableView::dense(nullptr, DType::kF16, {0, 128}, device());
  layer.forward(none, none);
}

// Over 2^20 routes make two chunks. Most of the hash table names no expert of this rank, which keeps the work small.
TEST_P(WholeLayer, RoutesEachChunkByItsOwnTokenIds) {
  constexpr int kTokens = 33001;
  Rank rank(device(), 16, 16);
  rank.projection = {.weight = rank.pool.normal(DType::kBF16, {64, 16}, 0.1F)};
  rank.router = Router({.top_k = kMaxTopK, .scoring = Scoring::kSqrtSoftplus, .scale = 16},
                       {.hash_table = rank.pool.indices({50, kMaxTopK}, 64)});
  EXPECT_TRUE(rank.works({rank.routed, rank.shared}, kTokens, rank.pool.indices({kTokens}, 50)));
}

TEST_P(WholeLayer, RefusesPartsThatDoNotFit) {
  Rank rank(device());
  const auto refuses = [&](std::string_view message, const std::function<void(MoEParts&)>& edit) {
    MoEParts parts = rank.parts({rank.routed, rank.shared});
    edit(parts);
    expect_refusal(message, [&] { MoE{parts}; });
  };
  refuses("projection.weight is missing", [](MoEParts& p) { p.projection = {}; });
  refuses("top_k is 9, but only 8 experts compete", [](MoEParts& p) { p.router = Router({.top_k = 9}); });
  refuses("shared_gate has shape [1, 64]", [](MoEParts& p) { p.shared_gate.shape[1] = 64; });
  refuses("a layer computes them", [&](MoEParts& p) { p.banks[1].shared_weights = rank.pool.floats({1}); });
  refuses("a bank has hidden size 128, but must have the projection's 256 or more",
          [](MoEParts& p) { p.projection.weight.shape[1] = p.shared_gate.shape[1] = 256; });
  refuses("projection.weight has type F16, but must be BF16 or F32",
          [](MoEParts& p) { p.projection.weight.dtype = p.shared_gate.dtype = DType::kF16; });

  const MoE layer(rank.parts({rank.routed}));
  const MutableView x = rank.pool.normal(DType::kBF16, {8, 128});
  expect_refusal("x has shape [8, 64], but must be [T, H = 128]", [&] { layer.forward(x.slice(1, 0, 64), x); });
  expect_refusal("out overlaps projection.weight",
                 [&] { layer.forward(x, retyped(rank.projection.weight, DType::kBF16)); });
  expect_refusal("but this call needs " + std::to_string(layer.workspace_bytes(8)),
                 [&] { layer.forward(x, x, {.launch = {.workspace = rank.pool.dirty_bytes(64)}}); });
  EXPECT_TRUE(rank.works({rank.routed}, 8));
}

}  // namespace
}  // namespace moefuse::test::layer
