// The unit of packed weights and of work: a panel of 64 rows, stored as a sequence of groups of columns.
//
// A SIMD lane belongs to one row and walks along K, so no sum ever crosses lanes. Each group is summed from zero,
// column by column, then scaled and added to the row's total. That order is the same for every vector width, tile and
// thread count, which is why a token's bits never depend on its batch.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/matrix.hpp"

namespace moefuse::cpu {

inline constexpr int kPanelRows = 64;
inline constexpr int kCacheLine = 64;

template <class T>
using PerRow = std::array<T, kPanelRows>;

// Consecutive rows of a checkpoint's matrix that go to consecutive rows of a panel.
struct PanelSource {
  const formats::Matrix* matrix = nullptr;
  int expert = 0;
  int first_row = 0;
  int rows = 0;
  int panel_row = 0;
  int lead = 0;  // columns of padding in front of the matrix
};

// sums[t] += panel * operands[t], for each token t.
struct PanelProduct {
  const std::byte* groups = nullptr;
  int cols = 0;  // whole groups
  std::span<const float* const> operands;
  PerRow<float>* sums = nullptr;  // aligned to a cache line
};

// All that the rest of the back end knows of a format.
struct PanelKernels {
  int group_cols = 0;
  int group_bytes = 0;  // whole cache lines
  float unit = 1;       // what the sums must still be multiplied by: a power of two
  void (*pack)(const PanelSource& source, std::byte* groups);  // over zeros, which decode as weights of zero
  void (*multiply)(const PanelProduct& product);
};

// For the best instruction set of this processor. The layout is the same for all of them.
PanelKernels panel_kernels(Format format);

}  // namespace moefuse::cpu
