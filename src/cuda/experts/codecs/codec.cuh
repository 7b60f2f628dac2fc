// What a codec is, and the pieces that codecs share. A codec is one weight format on one type of tensor core:
//
//   Traits                  the format
//   kOperand, kUnitBytes    the wgmma's type, and the size of a packed unit
//   encode(rows, t, unit)   writes thread t's part of a unit
//   load(unit, t)           reads it back from shared memory, ahead of its use
//   decode(loaded, out)     turns that into the thread's operands for the unit's four wgmmas
//   row_scale(rows, half)   what multiplies the row's finished sum
//
// All of it also runs on the host, where the tests check that decode undoes encode.
#pragma once

#include <cuda_bf16.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/experts/layout.hpp"
#include "formats/floats.hpp"
#include "formats/matrix.hpp"

namespace moefuse::cuda {

inline constexpr int kUnitSteps = 4;  // wgmmas in a unit

// A thread's weight operands: [step][register]. Register r belongs to the row of half r % 2.
using Fragments = std::uint32_t[kUnitSteps][4];

template <DType kType>
struct CodecDefaults {
  static constexpr DType kOperand = kType;
  static constexpr DType kRowType = kType == DType::kF16 ? DType::kF16 : DType::kBF16;  // of what the kernel writes
  static constexpr int kPerRegister = 4 / size_of(kType);
  static constexpr int kUnitCols = kUnitTokenBytes / size_of(kType);

  static constexpr bool kGainsFromPairing = false;  // also build the kernel as Paired<Codec>
  static constexpr bool kPaired = false;            // set by Paired alone
  static constexpr bool kReadsInDecode = false;     // load does no reading
  static constexpr bool kUnitScales = false;        // unit_scales(unit, t) multiplies each unit's sum
  static constexpr bool kNormalizesRows = false;    // encode needs ThreadRows::top_scale
  static constexpr int kMaxFoldedDrop = 0;          // if set, rows that span more binades need decode_step
  // What the quantize phase rounds the intermediate to, if the bank has one. BF16: it never has.
  static constexpr Precision kRounded = kType == DType::kE4M3 ? Precision::kFP8 : Precision::kBF16;

  // The column, within its unit, of an element of one of thread t's registers.
  static MOEFUSE_HD constexpr int col_of(int t, int step, int reg, int element) {
    return (kPerRegister * ((8 * step) + (4 * (reg / 2)) + (t % 4))) + element;
  }

  template <class Rows>
  static MOEFUSE_HD float row_scale(const Rows& /*rows*/, int /*half*/) {
    return 1;
  }
};

// The two rows that a thread packs, seen from the start of one unit. Padding reads as code 0.
template <class Traits>
struct ThreadRows {
  const formats::Matrix* matrix[2];
  int row[2];
  int expert;
  int first_col;
  float top_scale[2];  // the largest scale of a group that is not all zero

  [[nodiscard]] MOEFUSE_HD bool holds(int half, int col) const {
    return row[half] >= 0 && row[half] < matrix[half]->rows && first_col + col >= 0 &&
           first_col + col < matrix[half]->cols;
  }
  [[nodiscard]] MOEFUSE_HD std::uint32_t code(int half, int col) const {
    return holds(half, col) ? Traits::code(*matrix[half], expert, row[half], first_col + col) : 0;
  }
  // Padding takes the scale of the nearest weight.
  [[nodiscard]] MOEFUSE_HD float scale(int half, int col) const {
    const formats::Matrix& source = *matrix[half];
    return Traits::scale(source, expert, std::clamp(row[half], 0, source.rows - 1),
                         std::clamp(first_col + col, 0, source.cols - 1));
  }
  [[nodiscard]] MOEFUSE_HD float global_scale(int half) const { return Traits::global_scale(*matrix[half], expert); }
};

template <class T>
MOEFUSE_HD const T& element_at(const std::byte* array, int index) {
  return reinterpret_cast<const T*>(array)[index];
}
template <class T>
MOEFUSE_HD T& element_at(std::byte* array, int index) {
  return reinterpret_cast<T*>(array)[index];
}

// How a codec reads a packed unit, unless the kernel brings a reader of its own.
struct PlainReader {
  template <class T>
  static MOEFUSE_HD T at(const std::byte* array, int index) {
    return element_at<T>(array, index);
  }
};

MOEFUSE_HD std::uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// prmt: nibble i of `selector`, from 0 to 7, picks byte i of the result out of high:low.
MOEFUSE_HD std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  std::uint32_t result = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#else
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (8 * (selector >> (4 * i) & 7)) & 0xFF) << (8 * i);
#endif
  return result;
}

// Bytes 2 pair and 2 pair + 1 of `word`, one in each 16-bit half.
MOEFUSE_HD std::uint32_t spread_pair(std::uint32_t word, int pair) {
  return pick_bytes(word, 0, pair == 0 ? 0x4140 : 0x4342);
}

// Two BF16 values times one half of `scales`: a single instruction.
MOEFUSE_HD std::uint32_t scale_pair(std::uint32_t values, std::uint32_t scales, int half) {
  const auto& both = reinterpret_cast<const __nv_bfloat162&>(scales);
  const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(values),
                                         half == 0 ? __low2bfloat162(both) : __high2bfloat162(both));
  return reinterpret_cast<const std::uint32_t&>(product);
}

// An E4M3 scale's magnitude as an unsigned byte of five exponent and three mantissa bits, worth
// 2^(exponent - 10) (1 + mantissa / 8). Subnormals become normal, so shifting the byte left by 4 makes a BF16.
MOEFUSE_HD std::uint8_t widen_scale(float scale) {
  constexpr std::uint32_t kRebias = (127 - 10) << 7;
  return scale == 0 ? 0 : (formats::float_to_bf16(formats::magnitude_of(scale)) - kRebias) >> 4;
}

}  // namespace moefuse::cuda
