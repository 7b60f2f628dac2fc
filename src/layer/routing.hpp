// Checks a router's operands, and lowers them to what back ends read. Outputs are left to the caller.
#pragma once

#include "backend/backend.hpp"
#include "layer/overlap.hpp"

namespace moefuse::layer {

// Without `x` and `tokens`.
backend::LogitsCall describe_projection(const Projection& projection);
// Adds those. `x` is on the projection's device.
void add_tokens(backend::LogitsCall& call, const TensorView& x, Device device);

// Without `logits`, `tokens` and `token_ids`.
backend::RouteCall describe_router(const Router& router, std::int64_t experts, Device device);
// Adds the last two. Only a hash router looks at `token_ids`.
void add_tokens(backend::RouteCall& call, std::int64_t tokens, const TensorView& token_ids, Device device);

void check_overlaps(const OverlapCheck& overlap, const Projection& projection);
void check_overlaps(const OverlapCheck& overlap, const Router& router, const TensorView& token_ids);

}  // namespace moefuse::layer
