#include "moefuse/router.hpp"

#include "core/views.hpp"
#include "layer/checks.hpp"
#include "layer/config.hpp"
#include "layer/names.hpp"
#include "layer/routing.hpp"

namespace moefuse {
namespace layer {
namespace {

constexpr Names<Scoring, 3> kScorings{"scoring", {"softmax", "sigmoid", "sqrt_softplus"}};

void check_router_config(const RouterConfig& config) {
  check_range("top_k", config.top_k, 1, kMaxTopK);
  kScorings.check(config.scoring);
  check_range("groups", config.groups, 1, kMaxExperts);
  check_range("top_groups", config.top_groups, 1, config.groups);
  check_finite("the router's scale", config.scale);
}

void check_expert_count(const Router& router, std::int64_t experts) {
  const RouterConfig& config = router.config();
  check_range("the number of experts", experts, 1, kMaxExperts);
  if (experts % config.groups != 0) refuse("{} experts do not form {} equal groups", experts, config.groups);
  const std::int64_t group_size = experts / config.groups;
  if (config.top_k > config.top_groups * group_size) {
    refuse("top_k is {}, but only {} experts compete", config.top_k, config.top_groups * group_size);
  }
  if (config.groups > 1 && group_size < 2 && router.tables().bias.present()) {
    refuse("each group has one expert, but with a bias a group is scored by its best two");
  }
}

void check_hash_table(const TensorView& table, int top_k, Device device) {
  check_tensor("hash_table", table, kIndexTypes, {{"vocabulary"}, {"top_k", top_k}}, device);
  check_range("the vocabulary of hash_table", table.shape[0], 1, kMaxCount);
}

}  // namespace

backend::LogitsCall describe_projection(const Projection& projection) {
  const TensorView& weight = projection.weight;
  check_tensor("projection.weight", weight, kFloatTypes, {{"E"}, {"H"}}, weight.device);
  check_range("the number of experts", weight.shape[0], 1, kMaxExperts);
  check_width("the hidden size", weight.shape[1]);
  const Axis experts{"E", weight.shape[0]};
  return {.experts = static_cast<int>(experts.size),
          .hidden = static_cast<int>(weight.shape[1]),
          .weight = readable_rows("projection.weight", weight),
          .bias = optional_vector<float>("projection.bias", projection.bias, DType::kF32, experts, weight.device)};
}

void add_tokens(backend::LogitsCall& call, const TensorView& x, Device device) {
  check_tensor("x", x, {DType::kBF16, DType::kF16}, {{"T"}, {"H", call.hidden}}, device);
  if (call.weight.dtype != DType::kF32) check_dtype("x", x, {call.weight.dtype});
  call.tokens = checked_tokens(x.shape[0]);
  call.x = readable_rows("x", x);
}

backend::RouteCall describe_router(const Router& router, std::int64_t experts, Device device) {
  check_expert_count(router, experts);
  const RouterTables& tables = router.tables();
  backend::RouteCall call{
      .config = router.config(),
      .experts = static_cast<int>(experts),
      .bias = optional_vector<float>("bias", tables.bias, DType::kF32, {"E", experts}, device),
      .expert_scale = optional_vector<float>("expert_scale", tables.expert_scale, DType::kF32, {"E", experts}, device)};
  if (tables.hash_table.present()) {
    check_hash_table(tables.hash_table, call.config.top_k, device);
    call.hash_table = core::strided(tables.hash_table.batched());
    call.vocabulary = tables.hash_table.shape[0];
  }
  return call;
}

void add_tokens(backend::RouteCall& call, std::int64_t tokens, const TensorView& token_ids, Device device) {
  call.tokens = checked_tokens(tokens, call.config.top_k);
  if (call.hash_table.data == nullptr) return;
  if (!token_ids.present()) refuse("token_ids are missing, but this router chooses experts by token id");
  check_tensor("token_ids", token_ids, kIndexTypes, {{"T", tokens}}, device);
  call.token_ids = core::strided(token_ids.batched());
}

void check_overlaps(const OverlapCheck& overlap, const Projection& projection) {
  overlap.reads("projection.weight", projection.weight);
  overlap.reads("projection.bias", projection.bias);
}

void check_overlaps(const OverlapCheck& overlap, const Router& router, const TensorView& token_ids) {
  const RouterTables& tables = router.tables();
  overlap.reads("bias", tables.bias);
  overlap.reads("expert_scale", tables.expert_scale);
  overlap.reads("hash_table", tables.hash_table);
  if (tables.hash_table.present()) overlap.reads("token_ids", token_ids);
}

}  // namespace layer

Scoring parse_scoring(std::string_view name) { return layer::kScorings.parse(name); }
std::string_view to_string(Scoring scoring) { return layer::kScorings.name(scoring); }

// The tables meet the logits' size and device in route().
Router::Router(const RouterConfig& config, const RouterTables& tables) : config_(config), tables_(tables) {
  layer::check_router_config(config);
  layer::optional_vector<float>("bias", tables.bias, DType::kF32, {"E"}, tables.bias.device);
  layer::optional_vector<float>("expert_scale", tables.expert_scale, DType::kF32, {"E"}, tables.expert_scale.device);
  if (tables.hash_table.present()) layer::check_hash_table(tables.hash_table, config.top_k, tables.hash_table.device);
}

void Router::route(const TensorView& logits, const RouterOutput& out, const TensorView& token_ids,
                   Stream stream) const {
  const Device device = logits.device;
  layer::check_tensor("logits", logits, layer::kFloatTypes, {{"T"}, {"E"}}, device);
  backend::RouteCall call = layer::describe_router(*this, logits.shape[1], device);
  layer::add_tokens(call, logits.shape[0], token_ids, device);

  const layer::Axes axes = {{"T", call.tokens}, {"top_k", config_.top_k}};
  layer::check_dense("ids", out.ids, {DType::kI32}, axes, device);
  layer::check_dense("weights", out.weights, {DType::kF32}, axes, device);
  const layer::OverlapCheck overlap("ids", out.ids, "weights", out.weights);
  overlap.reads("logits", logits);
  layer::check_overlaps(overlap, *this, token_ids);
  if (call.tokens == 0) return;

  call.logits = core::strided(logits.batched());
  call.ids = static_cast<std::int32_t*>(out.ids.data);
  call.weights = static_cast<float*>(out.weights.data);
  backend::router_on(device).route(call, {device, stream});
}

void router_logits(const TensorView& x, const Projection& projection, const MutableView& logits, Stream stream) {
  const Device device = projection.weight.device;
  backend::LogitsCall call = layer::describe_projection(projection);
  layer::add_tokens(call, x, device);
  layer::check_dense("logits", logits, {DType::kF32}, {{"T", call.tokens}, {"E", call.experts}}, device);
  const layer::OverlapCheck overlap("logits", logits);
  overlap.reads("x", x);
  layer::check_overlaps(overlap, projection);
  if (call.tokens == 0) return;

  call.logits = static_cast<float*>(logits.data);
  backend::router_on(device).logits(call, {device, stream});
}

}  // namespace moefuse
