// The router's two steps, on the current device.
#pragma once

#include "backend/backend.hpp"

namespace moefuse::cuda::router {

void launch_logits(const backend::LogitsCall& call, backend::Queue queue);
void launch_route(const backend::RouteCall& call, backend::Queue queue);

}  // namespace moefuse::cuda::router
