// Runs a call of a few routes on the kernel made for that.
#pragma once

#include <cstddef>

#include "backend/calls.hpp"
#include "cuda/experts/params.hpp"

namespace moefuse::cuda {

// Enough for this call, or any of fewer tokens.
std::size_t few_routes_workspace_bytes(const backend::ForwardCall& call);

// Launches nothing and returns false if the call does not suit that kernel.
bool run_few_routes(const backend::ForwardCall& call, const Routing& routing, int multiprocessors, Stream stream);

}  // namespace moefuse::cuda
