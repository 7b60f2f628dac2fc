#include "moefuse/moe.hpp"

#include <utility>

#include "backend/backend.hpp"
#include "layer/checks.hpp"
#include "layer/config.hpp"
#include "layer/operands.hpp"
#include "layer/routing.hpp"
#include "layer/workspace.hpp"

namespace moefuse {
namespace {

// A layer's three steps, each without its tokens.
struct Steps {
  backend::LogitsCall logits;
  backend::RouteCall route;
  backend::LayerShape experts;
};

// A rank may hold no expert at all. It still owes its caller `add` or zeros, which a back end writes when it runs a
// bank that no id reaches.
backend::LayerShape no_experts(int hidden, DType token_type) {
  const ExpertsConfig config{.format = token_type == DType::kF16 ? Format::kF16 : Format::kBF16,
                             .experts = 1,
                             .hidden = hidden,
                             .intermediate = layer::kWidthStep};
  return {.bank_storage = {{{.config = config, .first_expert = kMaxExperts}}}, .bank_count = 1};
}

const void* describe_shared_gate(const MoEParts& parts) {
  const TensorView& weight = parts.projection.weight;
  layer::check_tensor("shared_gate", parts.shared_gate, {weight.dtype}, {{"rows", 1}, {"H", weight.shape[1]}},
                      weight.device);
  return layer::readable_rows("shared_gate", parts.shared_gate).data;
}

Steps describe_steps(const MoEParts& parts, DType token_type = DType::kBF16) {
  const Device device = parts.projection.weight.device;
  Steps steps{.logits = layer::describe_projection(parts.projection)};
  steps.route = layer::describe_router(parts.router, steps.logits.experts, device);
  steps.experts =
      parts.banks.empty() ? no_experts(steps.logits.hidden, token_type) : layer::describe_banks(parts.banks, device);
  steps.experts.top_k = steps.route.config.top_k;
  if (parts.shared_gate.present()) steps.logits.shared_gate = describe_shared_gate(parts);
  return steps;
}

// What passes from step to step for one chunk of tokens. Each element takes four bytes.
struct HandOver {
  std::size_t logits;
  std::size_t routes;  // the ids, and as much again for their weights
  std::size_t shared_weights;

  HandOver(const Steps& steps, int tokens)
      : logits(bytes(tokens, steps.logits.experts)),
        routes(bytes(tokens, steps.experts.top_k)),
        shared_weights(bytes(tokens, 1)) {}

  static std::size_t bytes(std::size_t rows, std::size_t cols) { return layer::round_up_to_alignment(rows * cols * 4); }
  [[nodiscard]] std::size_t total() const { return logits + (2 * routes) + shared_weights; }
};

layer::Chunks plan(const Steps& steps, Device device) {
  return layer::plan_forward(steps.experts, device, [&](int tokens) { return HandOver(steps, tokens).total(); });
}

void connect(Steps& steps, const HandOver& sizes, layer::Workspace& workspace) {
  steps.logits.logits = reinterpret_cast<float*>(workspace.take(sizes.logits));
  steps.route.logits = {steps.logits.logits, DType::kF32, 0, steps.logits.experts, 1};
  steps.route.ids = reinterpret_cast<std::int32_t*>(workspace.take(sizes.routes));
  steps.route.weights = reinterpret_cast<float*>(workspace.take(sizes.routes));
  auto* shared_weights = reinterpret_cast<float*>(workspace.take(sizes.shared_weights));
  if (steps.logits.shared_gate != nullptr) steps.logits.shared_weights = shared_weights;
}

// `experts` already has the chunk's tokens, which start at `first`.
void run_chunk(const Steps& steps, backend::ForwardCall experts, std::int64_t first, backend::Queue queue) {
  backend::LogitsCall logits = steps.logits;
  logits.tokens = experts.tokens;
  logits.x = experts.x;
  backend::router_on(queue.device).logits(logits, queue);

  backend::RouteCall route = steps.route;
  route.tokens = experts.tokens;
  route.token_ids = layer::skip_rows(route.token_ids, first);
  backend::router_on(queue.device).route(route, queue);

  experts.ids = {route.ids, DType::kI32, 0, experts.top_k, 1};
  experts.weights = {route.weights, DType::kF32, 0, experts.top_k, 1};
  for (backend::BankCall& bank : experts.bank_storage) {
    if (bank.shared) bank.shared_weights = logits.shared_weights;
  }
  backend::experts_on(queue.device).forward(experts, queue);
}

}  // namespace

MoE::MoE(MoEParts parts) : parts_(std::move(parts)) {
  describe_steps(parts_);
  for (const Bank& bank : parts_.banks) {
    const ExpertsConfig& config = bank.experts.config();
    if (config.hidden < hidden()) {
      layer::refuse("a bank has hidden size {}, but must have the projection's {} or more", config.hidden, hidden());
    }
    layer::check_dtype("projection.weight", parts_.projection.weight,
                       {layer::token_type(config.precision()), DType::kF32});
    if (bank.shared_weights.present()) {
      layer::refuse("a bank has shared_weights, but a layer computes them for each call, from its shared_gate");
    }
  }
}

std::size_t MoE::workspace_bytes(std::int64_t tokens) const {
  Steps steps = describe_steps(parts_);
  steps.experts.tokens = layer::checked_tokens(tokens, steps.experts.top_k);
  return layer::with_room_to_align(plan(steps, device()).bytes);
}

void MoE::forward(const TensorView& x, const MutableView& out, const ForwardOptions& options,
                  const TensorView& token_ids) const {
  Steps steps = describe_steps(parts_, x.dtype);
  layer::add_tokens(steps.logits, x, device());
  layer::add_tokens(steps.route, x.shape[0], token_ids, device());
  backend::ForwardCall experts = layer::describe_forward(steps.experts, {.values = x}, out, options, device());
  const layer::OverlapCheck overlap = layer::check_overlaps(parts_.banks, {.values = x}, out, options);
  layer::check_overlaps(overlap, parts_.projection);
  layer::check_overlaps(overlap, parts_.router, token_ids);
  overlap.reads("shared_gate", parts_.shared_gate);
  if (experts.tokens == 0) return;

  steps.experts.tokens = experts.tokens;
  const layer::Chunks chunks = plan(steps, device());
  const HandOver hand_over(steps, chunks.tokens);
  layer::Workspace workspace(options.launch, chunks.bytes, device());
  connect(steps, hand_over, workspace);
  experts.workspace = workspace.take(chunks.bytes - hand_over.total());
  layer::for_each_chunk(experts.tokens, chunks, [&](std::int64_t first, int count) {
    run_chunk(steps, layer::slice_tokens(experts, first, count), first, {device(), options.launch.stream});
  });
  workspace.finish();
}

}  // namespace moefuse
