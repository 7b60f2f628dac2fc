// How an expert's weights lie in its packed row.
//
// A matrix is cut into strips of 64 rows, the height of one wgmma, and a strip into units along K. A unit is what four
// wgmmas multiply with 128 bytes of each token, stored in the order that the 128 threads decode it. A strip's units
// are contiguous, so any run of them is one bulk copy.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/calls.hpp"
#include "formats/portable.hpp"

namespace moefuse::cuda {

using formats::ceil_div;

template <class Int>
MOEFUSE_HD constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

inline constexpr int kStripRows = 64;
inline constexpr int kUnitTokenBytes = 128;

// What the host needs to know of a codec.
struct CodecShape {
  int unit_cols = 0;
  int unit_bytes = 0;
};

// The first bytes of a packed row.
struct alignas(16) ExpertHeader {
  float alpha;
  float beta;
  float limit;
  float down_input_scale;
  // Per matrix: some row's scales span more than the codec can fold into its operands.
  std::uint32_t unfoldable[2];
};

enum Projection : std::uint8_t { kGateUp, kDown };

// wgmma gives thread t rows 16 (t / 32) + t % 32 / 4 and that plus 8: the two "halves" of "quad" t / 4. Output
// channels are dealt to rows so that what a thread holds of an even strip and the next is one contiguous store, and,
// in a gated matrix, so that its halves are the gate and the up of one channel.
MOEFUSE_HD constexpr int channel_of(bool gated, int strip, int quad, int half) {
  const int position = (strip / 2 * kStripRows) + (2 * quad) + (strip % 2);
  return gated ? position : (2 * position) + half;
}

// Where a row's scale and bias lie among its matrix's.
MOEFUSE_HD constexpr int row_index(int strip, int quad, int half) { return (strip * kStripRows) + (2 * quad) + half; }

// Offsets are from the start of the packed row.
struct MatrixLayout {
  bool gated = false;
  int channels = 0;  // outputs, with the padding ahead of a shard
  int cols = 0;      // K, likewise
  int strips = 0;
  int units = 0;  // in a strip
  std::int64_t units_offset = 0;
  std::int64_t scales_offset = 0;  // a float per row, which multiplies its sum
  std::int64_t biases_offset = 0;  // a float per row; 0 without biases
};

struct PackedLayout {
  MatrixLayout matrices[2];
  std::int64_t bytes = 0;

  // A shard that starts inside an FP8 scale block is padded with zero channels back to the block's start, so that
  // no unit straddles two blocks.
  PackedLayout(const ExpertsConfig& config, const CodecShape& codec) : bytes(backend::kAlignment) {
    const int intermediate = config.block_offset + config.intermediate;
    matrices[kGateUp] = {.gated = config.options.activation.gated(), .channels = intermediate, .cols = config.hidden};
    matrices[kDown] = {.channels = config.hidden, .cols = intermediate};
    for (MatrixLayout& matrix : matrices) {
      matrix.strips = 2 * ceil_div(matrix.channels, matrix.gated ? kStripRows : 2 * kStripRows);
      matrix.units = ceil_div(matrix.cols, codec.unit_cols);
      const std::int64_t vector_bytes = std::int64_t{matrix.strips} * kStripRows * std::int64_t{sizeof(float)};
      matrix.scales_offset = take(vector_bytes);
      if (config.has_bias) matrix.biases_offset = take(vector_bytes);
      matrix.units_offset = take(std::int64_t{matrix.strips} * matrix.units * codec.unit_bytes);
    }
  }

 private:
  std::int64_t take(std::int64_t size) {
    const std::int64_t offset = bytes;
    bytes += round_up<std::int64_t>(size, backend::kAlignment);
    return offset;
  }
};

}  // namespace moefuse::cuda
