// Reads a token's routes, [T, k] along row_stride and col_stride. Without weights, each id is packed with its own:
// (id << 16) | the weight's BF16 bits.
#pragma once

#include <cstdint>

#include "formats/strided.hpp"

namespace moefuse::formats {

MOEFUSE_HD std::int64_t route_id(const Strided& ids, const Strided& weights, std::int64_t token, int slot) {
  const std::int64_t stored = load_int(ids, 0, token, slot);
  return weights.data == nullptr ? stored >> 16 : stored;  // an arithmetic shift, so that -1 survives
}

MOEFUSE_HD float route_weight(const Strided& ids, const Strided& weights, std::int64_t token, int slot) {
  if (weights.data != nullptr) return load_float(weights, 0, token, slot);
  return bf16_to_float(static_cast<std::uint16_t>(load_int(ids, 0, token, slot)));
}

}  // namespace moefuse::formats
