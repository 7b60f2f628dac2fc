// The one list of formats.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <tuple>
#include <utility>

#include "formats/bf16.hpp"
#include "formats/f16.hpp"
#include "formats/fp8.hpp"
#include "formats/mxfp4.hpp"
#include "formats/nf3.hpp"
#include "formats/nvfp4.hpp"

namespace moefuse::formats {

using All = std::tuple<Bf16, F16, Fp8, Mxfp4, Nvfp4, Nf3>;

// Returns f(traits) for the traits of `format`.
template <std::size_t kIndex = 0, class F>
constexpr decltype(auto) visit(Format format, F&& f) {
  using Candidate = std::tuple_element_t<kIndex, All>;
  if constexpr (kIndex + 1 < std::tuple_size_v<All>) {
    if (format != Candidate::kFormat) return visit<kIndex + 1>(format, std::forward<F>(f));
  }
  return std::forward<F>(f)(Candidate());
}

// A format's traits as run-time values.
struct FormatInfo {
  Format format;
  std::string_view name;
  int code_bits;
  int group;
  bool block_scales;
  bool global_scale;
  bool unpacked_codes;
  DType data_type;
  std::span<const DType> scale_types;     // empty without scales
  std::span<const Precision> precisions;  // the default first

  // The weights that share a scale, given the block shape that the caller named.
  [[nodiscard]] constexpr BlockShape scale_block(BlockShape named) const {
    return block_scales ? named : BlockShape{.rows = 1, .cols = group};
  }
};

template <class T>
constexpr FormatInfo info_of(T /*traits*/) {
  return {.format = T::kFormat,
          .name = T::kName,
          .code_bits = T::kCodeBits,
          .group = T::kGroup,
          .block_scales = T::kBlockScales,
          .global_scale = T::kGlobalScale,
          .unpacked_codes = T::kUnpackedCodes,
          .data_type = T::kDataType,
          .scale_types = T::kScaleTypes,
          .precisions = T::kPrecisions};
}

constexpr FormatInfo info(Format format) {
  return visit(format, [](auto traits) { return info_of(traits); });
}

template <class... T>
constexpr auto formats_of(const std::tuple<T...>* /*list*/) {
  return std::array{T::kFormat...};
}

inline constexpr auto kFormats = formats_of(static_cast<const All*>(nullptr));

}  // namespace moefuse::formats
