// Every kind of router that models ship with, from tokens to ids and weights.
#include <map>

#include "reference/reference.hpp"
#include "support/arena.hpp"
#include "support/device_test.hpp"

namespace moefuse::test {
namespace {

// Named so that a sanitizer run, which picks suites by that word, reaches the routers too.
MOEFUSE_DEVICE_SUITE(SanitizeRouters);

constexpr int kHidden = 264;
constexpr int kVocabulary = 50;
constexpr double kNearTie = 1e-5;

struct Model {
  std::string name;
  int experts = 0;
  RouterConfig config;
  bool biased = false;
  bool scaled = false;
  bool hashed = false;
};

const std::vector<Model> kModels{
    {"OLMoE", 64, {.top_k = 8, .normalize = false}},
    {"Qwen3-Next", 512, {.top_k = 10}},
    {"Gemma-4", 128, {.top_k = 8}, false, true},
    {"DeepSeek-V3", 256, {.top_k = 8, .scoring = Scoring::kSigmoid, .groups = 8, .top_groups = 4, .scale = 2.5F}, true},
    {"groups without a bias", 160, {.top_k = 6, .groups = 8, .top_groups = 3}},
    {"Kimi K3", 896, {.top_k = 16, .scoring = Scoring::kSigmoid}, true},
    {"DeepSeek-V4", 384, {.top_k = 6, .scoring = Scoring::kSqrtSoftplus, .scale = 1.5F}, true},
    {"DeepSeek-V4 by hash", 256, {.top_k = 6, .scoring = Scoring::kSqrtSoftplus}, false, false, true},
    {"Llama-4", 16, {.top_k = 1, .scoring = Scoring::kSigmoid, .normalize = false}},
    {"the limits", kMaxExperts, {.top_k = kMaxTopK}},
    {"every expert", 5, {.top_k = 5}}};

RouterTables random_tables(const Model& model, Random& random, Arena& arena) {
  RouterTables tables;
  if (model.biased) tables.bias = arena.hold(uniform_tensor(DType::kF32, {model.experts}, random, -1.2, -0.8));
  if (model.scaled) tables.expert_scale = arena.hold(uniform_tensor(DType::kF32, {model.experts}, random, 0.5, 2));
  if (model.hashed) {
    tables.hash_table =
        arena.hold(uniform_tensor(DType::kI64, {kVocabulary, model.config.top_k}, random, 0, model.experts));
  }
  return tables;
}

// The order of a token's slots is free, and a hash table may repeat an expert.
std::map<int, double> weights_by_id(const Routes& routes, std::int64_t token) {
  const reference::Matrix ids = reference::read(routes.ids, {token});
  const reference::Matrix weights = reference::read(routes.weights, {token});
  std::map<int, double> result;
  for (std::int64_t slot = 0; slot < ids.cols(); ++slot) result[static_cast<int>(ids[0][slot])] += weights[0][slot];
  return result;
}

// Tokens whose margin is below `near_tie` are excused.
void expect_routes(const Model& model, const TensorView& logits, Arena& arena, double near_tie) {
  Random random(2);
  const std::int64_t tokens = logits.shape[0];
  const RouterTables tables = random_tables(model, random, arena);
  const TensorView token_ids =
      model.hashed ? arena.hold(uniform_tensor(DType::kI32, {tokens}, random, 0, kVocabulary)) : MutableView();
  const RouterOutput out{.ids = arena.allocate(DType::kI32, {tokens, model.config.top_k}),
                         .weights = arena.allocate(DType::kF32, {tokens, model.config.top_k})};
  Router(model.config, tables).route(logits, out, token_ids);
  const Tensor ids = copy_to(out.ids, Device::cpu());
  const Tensor weights = copy_to(out.weights, Device::cpu());
  const reference::Routing expected = reference::route(reference::read(logits), model.config, tables, token_ids);
  for (std::int64_t token = 0; token < tokens; ++token) {
    if (expected.margins[token] < near_tie) continue;
    std::map<int, double> actual = weights_by_id({ids, weights}, token);
    for (const auto& [id, weight] : weights_by_id(expected.routes(), token)) {
      ASSERT_NEAR(actual[id], weight, 1e-5 * weight)
          << model.name << ", token " << token << " of " << tokens << ", id " << id;
    }
  }
}

TEST_P(SanitizeRouters, AgreeWithTheOracle) {
  Random random(1);
  for (const Model& model : kModels) {
    for (const int tokens : {1, 70}) {
      Arena arena(device());
      const TensorView x = arena.hold(random_tensor(DType::kBF16, {tokens, kHidden}, random));
      const DType weight_type = model.biased ? DType::kF32 : DType::kBF16;
      const Projection projection{
          .weight = arena.hold(random_tensor(weight_type, {model.experts, kHidden}, random, 0.1)),
          .bias = arena.hold(random_tensor(DType::kF32, {model.experts}, random, 0.1))};
      const MutableView logits = arena.allocate(DType::kF32, {tokens, model.experts});
      router_logits(x, projection, logits);
      const reference::Expected expected{.values = reference::router_logits(x, projection)};
      EXPECT_LT(reference::compare(reference::read(logits), expected, {}).worst_row, 1e-5) << model.name;
      expect_routes(model, logits, arena, kNearTie);
    }
  }
}

TEST_P(SanitizeRouters, GiveTiesToTheLowerExpert) {
  Random random(1);
  for (Model model : kModels) {
    model.biased = false;
    Arena arena(device());
    const Tensor logits =
        tensor_from(DType::kBF16, {9, model.experts}, [&](std::int64_t) { return random.between(-2, 2); });
    expect_routes(model, arena.hold(logits), arena, 0);
  }
}

}  // namespace
}  // namespace moefuse::test
