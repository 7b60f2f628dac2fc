// E2M1 codes as BF16 operands, for NVFP4 and MXFP4.
//
// A code's sign at bit 15 and its three other bits at 8 to 6 make a BF16 worth the code times 2^-126, its subnormal
// included. One multiply then applies the group's scale and takes out that factor.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/experts/codecs/codec.cuh"

namespace moefuse::cuda {

// A word holds one step. Each 16-bit half of it holds one element of each of the four registers:
//
//   bit       15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
//   register   0  3  3  1  3  3  2  0  0  0  1  1  1  2  2  2
//   field      s  m  s  s  e  e  s  e  e  m  e  e  m  e  e  m
struct E2m1Word {
  static constexpr std::uint32_t kFields = 0x81C0'81C0;

  static MOEFUSE_HD std::uint32_t place(std::uint32_t code, int reg) {
    const std::uint32_t sign = code >> 3;
    if (reg < 3) return (sign << 15 | (code & 7) << 6) >> (3 * reg);
    return sign << 13 | (code >> 1 & 3) << 10 | (code & 1) << 14;
  }

  static MOEFUSE_HD void decode(std::uint32_t word, std::uint32_t scales, std::uint32_t (&out)[4]) {
    // One multiply moves register 3's scattered fields by three distances at once; the copies never overlap.
    const std::uint32_t gathered = (word >> 10 & 0x001B'001B) * (1 << 12 | 1 << 7 | 1 << 2);
    out[0] = scale_pair(word & kFields, scales, 0);
    out[1] = scale_pair(word << 3 & kFields, scales, 1);
    out[2] = scale_pair(word << 6 & kFields, scales, 0);
    out[3] = scale_pair(gathered & kFields, scales, 1);
  }
};

// A unit starts with [thread][step] words.
struct E2m1Codec : CodecDefaults<DType::kBF16> {
  static constexpr bool kGainsFromPairing = true;
  static constexpr int kCodeBytes = kStripRows * kUnitCols / 2;

  // `code_at(half, col)` gives the code to store.
  template <class CodeAt>
  static MOEFUSE_HD void encode_codes(int t, std::byte* unit, CodeAt code_at) {
    for (int step = 0; step < kUnitSteps; ++step) {
      std::uint32_t word = 0;
      for (int reg = 0; reg < 4; ++reg) {
        for (int i = 0; i < 2; ++i) word |= E2m1Word::place(code_at(reg % 2, col_of(t, step, reg, i)), reg) << (16 * i);
      }
      element_at<std::uint32_t>(unit, (kUnitSteps * t) + step) = word;
    }
  }
};

}  // namespace moefuse::cuda
