// The tasks that look for weights that no back end can run, for any format T.
#pragma once

#include <cstdint>

#include "core/tasks/task.hpp"
#include "formats/traits.hpp"

namespace moefuse::core {

// Weights that share a scale are cleared together by their largest code, and looked at singly only if that fails.
template <class T>
struct CheckWeights {
  static constexpr int kPiece = 256;
  formats::Matrix m;
  FaultWord* fault;

  [[nodiscard]] Range range() const {
    return {.outer = m.experts, .rows = m.rows, .pieces = formats::ceil_div(m.cols, kPiece)};
  }

  MOEFUSE_HD void operator()(int expert, int row, int piece) const {
    const float global = T::global_scale(m, expert);
    const int last = formats::smaller(kPiece * (piece + 1), m.cols);
    for (int first = kPiece * piece, end = 0; first < last; first = end) {
      end = formats::smaller(T::scale_end(m, first), last);
      const float scale = T::scale(m, expert, row, first);
      if (T::kE4m3Scales && !formats::is_nan(scale) && formats::round_to_e4m3(scale) != scale) {
        report(fault, m, expert, row, first, Fault::kInexactScale);
        return;
      }
      if (!m.unpacked_codes && fits_bf16(T::decode(largest_code(expert, row, first, end), scale, global))) continue;
      for (int col = first; col < end; ++col) {
        const std::uint32_t code = T::code(m, expert, row, col);
        const bool exists = code >> T::kCodeBits == 0;
        if (exists && fits_bf16(T::decode(code, scale, global))) continue;
        report(fault, m, expert, row, col, exists ? Fault::kNotFinite : Fault::kNoSuchCode);
        return;
      }
    }
  }

  // The bound is the tie between BF16's largest value and infinity.
  static MOEFUSE_HD bool fits_bf16(float value) { return formats::magnitude_of(value) < 0x1.FFp127F; }

  // A code whose magnitude none in [first, end) exceeds, counting NaN as the largest.
  [[nodiscard]] MOEFUSE_HD std::uint32_t largest_code(int expert, int row, int first, int end) const {
    if constexpr (T::kCodeBits < 8) {
      return T::encode(formats::kBf16Max, 1, 1);  // narrow codes have no NaN, so none need be read
    } else {
      constexpr std::uint32_t kBelowSign = (1U << (T::kCodeBits - 1)) - 1;
      std::int16_t largest = 0;  // the one type that every x86 takes a vector maximum of
      for (int col = first; col < end; ++col) {
        const auto magnitude = static_cast<std::int16_t>(T::code(m, expert, row, col) & kBelowSign);
        largest = magnitude > largest ? magnitude : largest;
      }
      return static_cast<std::uint32_t>(largest);
    }
  }
};

// A piece is a whole row.
template <class T>
struct CheckScaleRatio {
  formats::Matrix m;
  FaultWord* fault;

  [[nodiscard]] Range range() const { return {.outer = m.experts, .rows = m.rows}; }

  MOEFUSE_HD void operator()(int expert, int row, int /*piece*/) const {
    // Most rows pass on their scales alone, without a look at which groups are zero.
    if (group_too_small(expert, row, false) < 0) return;
    if (const int col = group_too_small(expert, row, true); col >= 0) {
      report(fault, m, expert, row, col, Fault::kScaleRatio);
    }
  }

  // The first column of the group with the smallest scale, if that is too far below the largest; else -1.
  [[nodiscard]] MOEFUSE_HD int group_too_small(int expert, int row, bool skip_zeros) const {
    float smallest = formats::kBf16Max;
    float largest = 0;
    int smallest_col = -1;
    for (int col = 0; col < m.cols; col += T::kGroup) {
      if (skip_zeros && is_zero(expert, row, col)) continue;
      const float scale = T::scale(m, expert, row, col);
      largest = formats::at_least(scale, largest);
      if (scale < smallest) {
        smallest = scale;
        smallest_col = col;
      }
    }
    return largest > smallest * T::kMaxScaleRatio ? smallest_col : -1;
  }

  [[nodiscard]] MOEFUSE_HD bool is_zero(int expert, int row, int first) const {
    for (int col = first; col < first + T::kGroup; ++col) {
      if (T::decode(T::code(m, expert, row, col), 1, 1) != 0) return false;
    }
    return true;
  }
};

}  // namespace moefuse::core
