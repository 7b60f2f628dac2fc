// The tasks of quantize() and dequantize(), for any format T.
#pragma once

#include <array>
#include <cstdint>

#include "core/tasks/task.hpp"
#include "formats/traits.hpp"

namespace moefuse::core {

// A piece is a run of weights along K: a group, or as few as fill whole bytes in any format.
template <class T>
inline constexpr int kRun = T::kGroup > 8 ? T::kGroup : 8;

template <class T>
Range runs_of(const formats::Matrix& m) {
  return {.outer = m.experts, .rows = m.rows, .pieces = m.cols / kRun<T>};
}

template <int kCount>
MOEFUSE_HD std::array<float, kCount> load_run(const formats::Strided& weights, int expert, int row, int col) {
  std::array<float, kCount> run{};
  // With the type a constant in each branch, the host compiler vectorizes the loop.
  const auto load_all = [&](DType dtype) {
    for (int i = 0; i < kCount; ++i) {
      run[i] = formats::load_float(weights.data, dtype, formats::offset_of(weights, expert, row, col + i));
    }
  };
  switch (weights.dtype) {
    case DType::kBF16: load_all(DType::kBF16); break;
    case DType::kF16: load_all(DType::kF16); break;
    default: load_all(DType::kF32); break;
  }
  return run;
}

// A wide scale, per block or per expert, covers more weights than one task sees. It starts at zero, is raised to its
// weights' amax, and is then turned into the scale.
struct ClearWideScale {
  float* scales;

  MOEFUSE_HD void operator()(std::int64_t /*outer*/, std::int64_t /*row*/, std::int64_t i) const { scales[i] = 0; }
};

template <class T>
struct RaiseWideScale {
  QuantizeCall call;

  MOEFUSE_HD void operator()(int expert, int row, int run) const {
    const int col = run * kRun<T>;
    const std::int64_t index = T::kBlockScales ? T::scale_offset(call.result, expert, row, col) : expert;
    raise_to(call.wide_scales + index, formats::amax_of(load_run<kRun<T>>(call.weights, expert, row, col)));
  }
};

template <class T>
struct FinishWideScale {
  float* scales;

  MOEFUSE_HD void operator()(std::int64_t /*outer*/, std::int64_t /*row*/, std::int64_t i) const {
    scales[i] = T::wide_scale(scales[i]);
  }
};

template <class T>
struct EncodeRun {
  using Weights = std::array<float, kRun<T>>;
  QuantizeCall call;

  MOEFUSE_HD void operator()(int expert, int row, int run) const {
    const formats::Matrix& m = call.result;
    const int col = run * kRun<T>;
    const Weights weights = load_run<kRun<T>>(call.weights, expert, row, col);
    if (const int bad = first_out_of_range(weights); bad < kRun<T>) {
      report(call.fault, m, expert, row, col + bad, Fault::kNotFinite);
      return;
    }

    const float global = T::global_scale(m, expert);
    float scale = 0;
    if constexpr (T::kGroup > 1) {
      scale = T::group_scale(weights, global);
      formats::store_float(call.scales, m.scales.dtype, T::scale_offset(m, expert, row, col), scale);
    } else {
      scale = T::scale(m, expert, row, col);
    }

    std::array<std::uint32_t, kRun<T>> codes{};
    for (int i = 0; i < kRun<T>; ++i) codes[i] = T::encode(weights[i], scale, global);
    const std::int64_t first = (((std::int64_t{expert} * m.rows) + row) * m.cols) + col;
    pack(codes, call.data + (first / 8 * T::kCodeBits));
  }

  static MOEFUSE_HD int first_out_of_range(const Weights& weights) {
    int first = kRun<T>;
    for (int i = 0; i < kRun<T>; ++i) {
      const int index = formats::magnitude_of(weights[i]) <= T::kLargestWeight ? kRun<T> : i;
      first = index < first ? index : first;
    }
    return first;
  }

  // As one little-endian stream of bits.
  static MOEFUSE_HD void pack(const std::array<std::uint32_t, kRun<T>>& codes, std::uint8_t* out) {
    if constexpr (T::kCodeBits == 16) {
      // Whole codes: CUDA 13.0 compiles a byte store of a converted float into a conversion to an integer.
      for (int i = 0; i < kRun<T>; ++i) reinterpret_cast<std::uint16_t*>(out)[i] = static_cast<std::uint16_t>(codes[i]);
    } else {
      for (int first = 0; first < kRun<T>; first += 8) {
        std::uint64_t word = 0;
        for (int i = 0; i < 8; ++i) word |= std::uint64_t{codes[first + i]} << (i * T::kCodeBits);
        for (int byte = 0; byte < T::kCodeBits; ++byte) *out++ = static_cast<std::uint8_t>(word >> (8 * byte));
      }
    }
  }
};

// A piece is eight weights, or what is left of the row.
template <class T>
struct DecodeEight {
  formats::Matrix m;
  float* out;

  [[nodiscard]] Range range() const {
    return {.outer = m.experts, .rows = m.rows, .pieces = formats::ceil_div(m.cols, 8)};
  }

  MOEFUSE_HD void operator()(int expert, int row, int piece) const {
    float* const out_row = out + (((std::int64_t{expert} * m.rows) + row) * m.cols);
    const float global = T::global_scale(m, expert);
    const int last = formats::smaller(8 * (piece + 1), m.cols);
    for (int col = 8 * piece; col < last;) {
      const float scale = T::scale(m, expert, row, col);
      for (const int end = formats::smaller(T::scale_end(m, col), last); col < end; ++col) {
        out_row[col] = T::decode(T::code(m, expert, row, col), scale, global);
      }
    }
  }
};

}  // namespace moefuse::core
