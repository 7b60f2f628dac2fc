// Compiles the codecs and products for each instruction set, and picks among them at run time. Highway includes this
// file again for each one.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>

#include "cpu/panel.hpp"
#include "cpu/simd/targets.hpp"
#include "formats/list.hpp"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();

#include "cpu/simd/vectors-inl.hpp"
#include "cpu/simd/codec-inl.hpp"
#include "cpu/simd/lookup-inl.hpp"
#include "cpu/simd/product-inl.hpp"
// clang-format on

// One for each of formats::All.
#include "cpu/codecs/bf16-inl.hpp"
#include "cpu/codecs/f16-inl.hpp"
#include "cpu/codecs/fp8-inl.hpp"
#include "cpu/codecs/mxfp4-inl.hpp"
#include "cpu/codecs/nf3-inl.hpp"
#include "cpu/codecs/nvfp4-inl.hpp"

namespace moefuse::cpu::HWY_NAMESPACE {
namespace {

template <class Traits>
HWY_FLATTEN void pack(const PanelSource& source, std::byte* groups) {
  using C = Codec<Traits>;
  // The rows are more streams than the hardware's prefetchers follow.
  constexpr std::size_t kAhead = 4 * kCacheLine;
  auto* group = reinterpret_cast<C::Group*>(groups);
  for (int start = -source.lead; start < source.matrix->cols; start += C::kCols, ++group) {
    const int col = std::max(start, 0);
    SourceRun<Traits> run{.matrix = *source.matrix,
                          .expert = source.expert,
                          .row = source.first_row,
                          .col = col,
                          .count = std::min(start + C::kCols, source.matrix->cols) - col,
                          .lead = col - start};
    for (int row = source.panel_row, end = row + source.rows; row < end; ++row, ++run.row) {
      prefetch(run.address(0), kAhead, C::kCols * Traits::kCodeBits / 8);
      C::pack(run, row, *group);
    }
  }
}

PanelKernels kernels_of(Format format) {
  return formats::visit(format, []<class Traits>(Traits) {
    using C = Codec<Traits>;
    static_assert(sizeof(typename C::Group) % kCacheLine == 0);
    return PanelKernels{C::kCols, sizeof(typename C::Group), C::kUnit, &pack<Traits>, &multiply<C>};
  });
}

}  // namespace
}  // namespace moefuse::cpu::HWY_NAMESPACE

HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moefuse::cpu {

HWY_EXPORT(kernels_of);

PanelKernels panel_kernels(Format format) { return HWY_DYNAMIC_DISPATCH(kernels_of)(format); }

}  // namespace moefuse::cpu
#endif
