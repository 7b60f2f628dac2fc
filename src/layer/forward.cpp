// Runs banks on routed tokens.
#include "backend/backend.hpp"
#include "core/views.hpp"
#include "layer/checks.hpp"
#include "layer/operands.hpp"
#include "layer/workspace.hpp"
#include "moefuse/experts.hpp"

namespace moefuse {
namespace {

Device device_of(std::span<const Bank> banks) { return banks.empty() ? Device() : banks.front().experts.device(); }

layer::Chunks plan(const backend::LayerShape& shape, Device device) {
  return layer::plan_forward(shape, device, [](int /*tokens*/) { return std::size_t{0}; });
}

void add_routes(backend::ForwardCall& call, const Routes& routes, Device device) {
  const layer::Axis tokens{"T", call.tokens};
  layer::check_tensor("ids", routes.ids, layer::kIndexTypes, {tokens, {"k"}}, device);
  layer::checked_tokens(call.tokens, routes.ids.shape[1]);
  call.top_k = static_cast<int>(routes.ids.shape[1]);
  call.ids = core::strided(routes.ids.batched());
  if (!routes.weights.present()) {
    layer::check_dtype("ids, packed with their weights,", routes.ids, {DType::kI32});
    return;
  }
  layer::check_tensor("weights", routes.weights, layer::kFloatTypes, {tokens, {"k", call.top_k}}, device);
  call.weights = core::strided(routes.weights.batched());
}

}  // namespace

void forward(std::span<const Bank> banks, const Input& x, const Routes& routes, const MutableView& out,
             const ForwardOptions& options) {
  const Device device = device_of(banks);
  backend::ForwardCall call = layer::describe_forward(layer::describe_banks(banks, device), x, out, options, device);
  add_routes(call, routes, device);
  for (const Bank& bank : banks) {
    if (bank.shared_weights.present()) layer::check_shape("shared_weights", bank.shared_weights, {{"T", call.tokens}});
  }
  const layer::OverlapCheck overlap = layer::check_overlaps(banks, x, out, options);
  overlap.reads("ids", routes.ids);
  overlap.reads("weights", routes.weights);
  if (call.tokens == 0) return;

  const layer::Chunks chunks = plan(call, device);
  layer::Workspace workspace(options.launch, chunks.bytes, device);
  call.workspace = workspace.take(chunks.bytes);
  layer::for_each_chunk(call.tokens, chunks, [&](std::int64_t first, int count) {
    backend::experts_on(device).forward(layer::slice_tokens(call, first, count), {device, options.launch.stream});
  });
  workspace.finish();
}

std::size_t workspace_bytes(std::span<const Bank> banks, std::int64_t tokens, int top_k) {
  backend::LayerShape shape = layer::describe_banks(banks, device_of(banks));
  shape.tokens = layer::checked_tokens(tokens, top_k);
  shape.top_k = top_k;
  return layer::with_room_to_align(plan(shape, device_of(banks)).bytes);
}

void Experts::forward(const Input& x, const Routes& routes, const MutableView& out, const ForwardOptions& options,
                      const Placement& placement) const {
  const Bank bank{.experts = *this, .placement = placement};
  moefuse::forward({&bank, 1}, x, routes, out, options);
}

std::size_t Experts::workspace_bytes(std::int64_t tokens, int top_k) const {
  const Bank bank{.experts = *this};
  return moefuse::workspace_bytes({&bank, 1}, tokens, top_k);
}

}  // namespace moefuse
