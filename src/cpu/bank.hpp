// Runs one bank's planned routes: gate and up, the activation, then down.
#pragma once

#include <cstdint>
#include <span>

#include "backend/calls.hpp"
#include "cpu/layout.hpp"
#include "cpu/plan.hpp"
#include "cpu/threads.hpp"

namespace moefuse::cpu {

struct BankJob {
  const backend::BankCall& bank;
  const Layout& layout;
  Plan plan;
  const float* inputs;  // operands [tokens, layout.gate_up.cols]
  float* intermediate;  // room for [routes, layout.down.cols]
  backend::MutableRows results;
  int result_cols;
};

void run_bank(const BankJob& job, const Threads& threads);

}  // namespace moefuse::cpu
