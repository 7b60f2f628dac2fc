// Turns a checkpoint's matrices into packed rows.
#pragma once

#include "backend/calls.hpp"

namespace moefuse::cpu {

void pack_experts(const backend::PackCall& call);

}  // namespace moefuse::cpu
