// What a format must provide to run on the CPU.

namespace moefuse::cpu::HWY_NAMESPACE {

// One row's weights for one group, in a checkpoint's layout. They fill the group unless K is ragged.
template <class Traits>
struct SourceRun {
  using Element = std::conditional_t<Traits::kCodeBits == 16, std::uint16_t, std::uint8_t>;
  static constexpr int kElementBits = 8 * sizeof(Element);

  [[nodiscard]] HWY_INLINE bool unpacked() const { return Traits::kUnpackedCodes && matrix.unpacked_codes; }

  // Of the stored elements that hold the run.
  [[nodiscard]] HWY_INLINE Element element(int index) const { return formats::load_as<Element>(address(index), 0); }

  // Two neighbours, the first in the low bits.
  [[nodiscard]] HWY_INLINE std::uint32_t pair(int index) const {
    return element(2 * index) | std::uint32_t{element((2 * index) + 1)} << kElementBits;
  }

  [[nodiscard]] HWY_INLINE const char* address(int index) const {
    const int first = unpacked() ? col : col * Traits::kCodeBits / kElementBits;
    const std::int64_t offset = formats::offset_of(matrix.data, expert, row, first) + (index * matrix.data.col_stride);
    return static_cast<const char*>(matrix.data.data) + (offset * std::int64_t{sizeof(Element)});
  }

  [[nodiscard]] HWY_INLINE float scale() const { return Traits::scale(matrix, expert, row, col); }

  // Of an E4M3 or E8M0 scale.
  [[nodiscard]] HWY_INLINE std::uint8_t scale_byte() const {
    return formats::load_as<std::uint8_t>(matrix.scales.data, Traits::scale_offset(matrix, expert, row, col));
  }

  // A copy: packing stores bytes, which for all the compiler knows could overwrite a matrix held by reference.
  formats::Matrix matrix;
  int expert;
  int row;
  int col;
  int count;
  int lead;  // the group's columns that come before `col`
};

// A group is decoded in steps of Codec::kStepCols columns. The loop over a step is unrolled, so `col` is a constant
// there, and with it every shift and mask.
struct Place {
  std::ptrdiff_t step;
  int col;  // within the step
  int lane;
};

// Each specialization, in codecs/, has
//   kCols                  the columns of a group: a divisor of 128 that one scale covers
//   kStepCols              the columns of a step
//   kUnit                  a weight is weights() * scales() * kUnit
//   Group                  the bytes of a group
//   pack(run, row, group)  stores one row
//   weights(group, place)  one column of a slice
//   scales(group, lane)    what multiplies the slice's sums over the group
template <class Traits>
struct Codec;

}  // namespace moefuse::cpu::HWY_NAMESPACE
