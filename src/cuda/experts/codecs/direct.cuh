// Weights that the tensor cores take as they are: BF16, F16, and FP8 with FP8 activations.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/experts/codecs/codec.cuh"
#include "formats/bf16.hpp"
#include "formats/f16.hpp"

namespace moefuse::cuda {

// A unit is [step][thread][register]: a warp reads each step as 512 consecutive bytes.
template <class Format, DType kType>
struct DirectCodec : CodecDefaults<kType> {
  using Base = CodecDefaults<kType>;
  using Traits = Format;
  static constexpr int kUnitBytes = kStripRows * kUnitTokenBytes;

  static MOEFUSE_HD void encode(const ThreadRows<Traits>& rows, int t, std::byte* unit) {
    for (int step = 0; step < kUnitSteps; ++step) {
      std::uint32_t words[4] = {};
      for (int reg = 0; reg < 4; ++reg) {
        for (int i = 0; i < Base::kPerRegister; ++i) {
          words[reg] |= rows.code(reg % 2, Base::col_of(t, step, reg, i)) << (i * Traits::kCodeBits);
        }
      }
      element_at<uint4>(unit, (128 * step) + t) = {words[0], words[1], words[2], words[3]};
    }
  }

  // Reading ahead would take 16 more registers, so decode does the reading.
  template <class Reader>
  struct Unread {
    const std::byte* words;
  };
  static constexpr bool kReadsInDecode = true;

  template <class Reader = PlainReader>
  static MOEFUSE_HD Unread<Reader> load(const std::byte* unit, int t) {
    return {unit + (t * sizeof(uint4))};
  }

  template <class Reader>
  static MOEFUSE_HD void decode(Unread<Reader> unit, Fragments& out) {
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step) {
      const uint4 loaded = Reader::template at<uint4>(unit.words, 128 * step);
#pragma unroll
      for (int reg = 0; reg < 4; ++reg) out[step][reg] = word_of(loaded, reg);
    }
  }
};

using Bf16Codec = DirectCodec<formats::Bf16, DType::kBF16>;
using F16Codec = DirectCodec<formats::F16, DType::kF16>;

}  // namespace moefuse::cuda
