// The arguments and shared memory of the kernel for a few routes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/experts/params.hpp"

namespace moefuse::cuda {

inline constexpr int kFewThreads = 512;
inline constexpr int kMaxFewTerms = 32;  // a lane each
inline constexpr int kMaxFewCols = 16384;
inline constexpr int kBandQuads = 8;  // a band is the 16 rows of a strip that one warp of a warpgroup would hold
inline constexpr int kStripBands = 4;

// The units that a warp has in flight at once: about as many bytes as its registers hold.
MOEFUSE_HD constexpr int piece_units(int unit_bytes) {
  constexpr int kPieceBytes = 10 << 10;  // of the whole strip
  return std::min(4, kPieceBytes / unit_bytes);
}

// One band of one route's matrix.
struct alignas(16) BandItem {
  const std::byte* units;  // of its strip
  std::uint32_t token;     // the shared address of its row
  std::int16_t route;
  std::int16_t band;
};

// One launch runs one projection of one bank.
struct FewParams {
  Routing routing;
  int bank = 0;
  Projection projection = kGateUp;
  MatrixLayout weights;
  const std::byte* packed = nullptr;
  std::int64_t packed_stride = 0;
  Activation::Kind activation = Activation::Kind::kSwiGLU;

  QuantizeJob in;  // the tokens, or the intermediate by live route; its outputs are left unset
  float nvfp4_scale = 0;
  int units = 0;   // that hold the input's columns
  int pieces = 0;  // in a band

  backend::MutableRows out;  // the intermediate, or the tokens' sums
  int out_cols = 0;
  backend::Rows add;

  // Dynamic shared memory holds the operand rows, then the items, their totals, and their pieces' sums.
  int row_bytes = 0;
  int max_rows = 0;
  int max_items = 0;

  [[nodiscard]] MOEFUSE_HD int items_offset() const { return max_rows * row_bytes; }
  [[nodiscard]] MOEFUSE_HD int totals_offset() const { return items_offset() + (max_items * int{sizeof(BandItem)}); }
  [[nodiscard]] MOEFUSE_HD int sums_offset() const { return totals_offset() + (max_items * kSumBytes); }
  [[nodiscard]] std::int64_t shared_bytes() const {
    return sums_offset() + (std::int64_t{max_items} * pieces * kSumBytes);
  }

 private:
  static constexpr int kSumBytes = 2 * kBandQuads * sizeof(float);
};

}  // namespace moefuse::cuda
