// Tasks on plain tensors.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/tasks/task.hpp"
#include "formats/strided.hpp"

namespace moefuse::core {

// The two leading axes share `outer`.
struct CopyElement {
  TensorView from;
  MutableView to;

  [[nodiscard]] Range range() const {
    return {.outer = to.shape[0] * to.shape[1], .rows = to.shape[2], .pieces = to.shape[3]};
  }

  MOEFUSE_HD void operator()(std::int64_t outer, std::int64_t row, std::int64_t col) const {
    const auto offset = [&](const Extents& strides) {
      return (outer / to.shape[1] * strides[0]) + (outer % to.shape[1] * strides[1]) + (row * strides[2]) +
             (col * strides[3]);
    };
    const std::int64_t source = offset(from.strides);
    const std::int64_t target = offset(to.strides);
    if (from.dtype != to.dtype) {
      formats::store_float(to.data, to.dtype, target, formats::load_float(from.data, from.dtype, source));
      return;
    }
    switch (size_of(to.dtype)) {
      case 1: move<std::uint8_t>(source, target); break;
      case 2: move<std::uint16_t>(source, target); break;
      case 4: move<std::uint32_t>(source, target); break;
      default: move<std::uint64_t>(source, target); break;
    }
  }

  template <class T>
  MOEFUSE_HD void move(std::int64_t source, std::int64_t target) const {
    formats::store_as(to.data, target, formats::load_as<T>(from.data, source));
  }
};

// Box and Muller's transform of a hash of the pair's index.
struct FillNormalPair {
  void* data;
  DType dtype;
  std::int64_t elements;
  std::uint64_t seed;
  float deviation;

  [[nodiscard]] Range range() const { return {.pieces = (elements + 1) / 2}; }

  // SplitMix64's output function.
  static MOEFUSE_HD std::uint64_t mix(std::uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xBF58'476D'1CE4'E5B9ULL;
    bits = (bits ^ (bits >> 27)) * 0x94D0'49BB'1331'11EBULL;
    return bits ^ (bits >> 31);
  }

  MOEFUSE_HD void operator()(std::int64_t /*outer*/, std::int64_t /*row*/, std::int64_t pair) const {
    const std::uint64_t bits = mix(mix(seed) + (static_cast<std::uint64_t>(pair + 1) * 0x9E37'79B9'7F4A'7C15ULL));
    const float uniform = static_cast<float>(static_cast<int>(bits >> 40) + 1) * 0x1p-24F;  // in (0, 1]
    const float angle =
        static_cast<float>(static_cast<int>(bits & 0xFF'FFFFU)) * (0x1p-23F * std::numbers::pi_v<float>);
    const float radius = deviation * sqrtf(-2 * logf(uniform));
    const float first = radius * cosf(angle);
    const float second = radius * sinf(angle);
    formats::store_float(data, dtype, 2 * pair, first);
    if ((2 * pair) + 1 < elements) formats::store_float(data, dtype, (2 * pair) + 1, second);
  }
};

}  // namespace moefuse::core
