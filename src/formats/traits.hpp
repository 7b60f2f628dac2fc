// What all formats share: where a weight's code and scales are stored.
//
// A format derives from Traits<itself> and states
//   kFormat, kName
//   kCodeBits       bits a weight; narrow codes are packed along K from each byte's low bit
//   kDataType       the type of `data`
//   kPrecisions     the activations it runs with, the default first
//   kLargestWeight  the largest magnitude that the quantizer takes
//   decode(code, scale, global_scale) and its inverse encode(weight, scale, global_scale)
// and overrides those defaults below that do not suit it. With groups, its quantizer also needs
// group_scale(weights, global_scale); with block or global scales, wide_scale(amax).
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "formats/strided.hpp"
#include "moefuse/experts.hpp"

namespace moefuse::formats {

// Of a scale in one expert's 128x4-swizzled scales: tiles of 128 rows by 4 columns follow each other along a row of
// tiles, and inside a tile rows 32 apart are neighbours.
MOEFUSE_HD std::int64_t swizzled_offset(int row, int col, int padded_cols) {
  const std::int64_t tile = (std::int64_t{row / 128} * (padded_cols / 4)) + (col / 4);
  const int in_tile = (row % 32 * 16) + (row % 128 / 32 * 4) + (col % 4);
  return (tile * 512) + in_tile;
}

template <std::size_t kSize>
MOEFUSE_HD float amax_of(const std::array<float, kSize>& values) {
  float amax = 0;
  for (const float value : values) amax = at_least(magnitude_of(value), amax);
  return amax;
}

// The FP32 scale that maps `amax` to `largest`. Its floor keeps every product with a group's scale normal.
MOEFUSE_HD float scale_to_fit(float amax, float largest) {
  return amax == 0 ? 1.0F : divide(at_least(amax, 1e-30F), largest);
}

template <class Self>
struct Traits {  // NOLINT(bugprone-crtp-constructor-accessibility): formats are aggregates, passed as tags
  static constexpr int kGroup = 1;                      // weights per scale along K; 1 without groups
  static constexpr bool kBlockScales = false;           // a scale per Matrix::block, in place of groups
  static constexpr bool kGlobalScale = false;           // one more scale per expert
  static constexpr std::array<DType, 0> kScaleTypes{};  // the quantizer writes the first
  static constexpr bool kUnpackedCodes = false;         // may also come as one code a byte
  static constexpr bool kE4m3Scales = false;            // scales of any type must be exact in E4M3
  static constexpr float kMaxScaleRatio = 0;            // between the non-zero groups of a row; 0 is no limit

  // The stored bits.
  static MOEFUSE_HD std::uint32_t code(const Matrix& m, int expert, int row, int col) {
    constexpr int kBits = Self::kCodeBits;
    const auto byte = [&](int index) -> std::uint32_t {
      return load_as<std::uint8_t>(m.data.data, offset_of(m.data, expert, row, index));
    };
    if constexpr (kBits == 16) {
      return load_as<std::uint16_t>(m.data.data, offset_of(m.data, expert, row, col));
    } else {
      if (kBits == 8 || (Self::kUnpackedCodes && m.unpacked_codes)) return byte(col);
      const int first = col * kBits / 8;
      const int shift = col * kBits % 8;
      const bool straddles = 8 % kBits != 0 && shift + kBits > 8;
      const std::uint32_t window = byte(first) | (straddles ? byte(first + 1) << 8 : 0U);
      return (window >> shift) & ((1U << kBits) - 1);
    }
  }

  // Where in `m.scales` the weight's group or block has its scale.
  static MOEFUSE_HD std::int64_t scale_offset(const Matrix& m, int expert, int row, int col) {
    const int whole_row = m.origin.row + (row * m.origin.row_step);
    const int whole_col = m.origin.col + col;
    if constexpr (Self::kBlockScales) {
      return offset_of(m.scales, expert, whole_row / m.block.rows, m.block.cols == 0 ? 0 : whole_col / m.block.cols);
    } else {
      const int group = whole_col / Self::kGroup;
      if (m.swizzled_cols == 0) return offset_of(m.scales, expert, whole_row, group);
      return (expert * m.scales.outer_stride) + swizzled_offset(whole_row, group, m.swizzled_cols);
    }
  }

  static MOEFUSE_HD float scale(const Matrix& m, int expert, int row, int col) {
    if constexpr (Self::kBlockScales || Self::kGroup > 1) {
      return load_float(m.scales.data, m.scales.dtype, scale_offset(m, expert, row, col));
    } else {
      return 1;
    }
  }

  // The first column after `col` with another scale. It may lie beyond the matrix.
  static MOEFUSE_HD int scale_end(const Matrix& m, int col) {
    if (Self::kGroup > 1) return ((col / Self::kGroup) + 1) * Self::kGroup;
    if (!Self::kBlockScales || m.block.cols == 0) return m.cols;
    return col + m.block.cols - ((m.origin.col + col) % m.block.cols);
  }

  static MOEFUSE_HD float global_scale(const Matrix& m, int expert) {
    return Self::kGlobalScale ? load_as<float>(m.global_scale.data, expert * m.global_scale.outer_stride) : 1.0F;
  }

  // The dequantized weight.
  static MOEFUSE_HD float value(const Matrix& m, int expert, int row, int col) {
    return Self::decode(code(m, expert, row, col), scale(m, expert, row, col), global_scale(m, expert));
  }
};

}  // namespace moefuse::formats
