// The two entries, each with its workspace: routed tokens through several banks, and grouped rows through one.
#pragma once

#include <cstddef>

#include "backend/calls.hpp"

namespace moefuse::cpu {

std::size_t layer_workspace_bytes(const backend::LayerShape& shape);
void run_layer(const backend::ForwardCall& call);

std::size_t groups_workspace_bytes(const ExpertsConfig& config, int rows);
void run_groups(const backend::GroupedCall& call);

}  // namespace moefuse::cpu
