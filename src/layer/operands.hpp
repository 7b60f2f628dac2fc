// Checks the operands that every entry into the experts shares, and lowers them to what back ends read.
#pragma once

#include <span>

#include "backend/backend.hpp"
#include "layer/overlap.hpp"

namespace moefuse::layer {

backend::BankCall describe_bank(const Experts& experts);

// The banks of one layer, in the back end's order. `tokens` and `top_k` are left at 0.
backend::LayerShape describe_banks(std::span<const Bank> banks, Device device);

struct InputRows {
  int cols = 0;
  backend::Rows values;
  formats::Strided scales;
};

// `x` is [T, H], or [E, capacity, H] if `rank` is 3.
InputRows describe_input(const Input& x, std::span<const backend::BankCall> banks, Device device, int rank = 2);

// A call without its routes and workspace.
backend::ForwardCall describe_forward(const backend::LayerShape& shape, const Input& x, const MutableView& out,
                                      const ForwardOptions& options, Device device);

// Checks `out` and the workspace against `x`, `add` and the banks. The caller goes on with its other inputs.
OverlapCheck check_overlaps(std::span<const Bank> banks, const Input& x, const MutableView& out,
                            const ForwardOptions& options);

// The same call, on `count` of its tokens.
backend::ForwardCall slice_tokens(backend::ForwardCall call, std::int64_t first, int count);

// Advances a [T, ...] operand by `rows`. An absent one stays absent.
formats::Strided skip_rows(formats::Strided operand, std::int64_t rows);

}  // namespace moefuse::layer
