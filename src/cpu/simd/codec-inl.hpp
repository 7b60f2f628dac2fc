// What a format must provide to run on the CPU.

namespace moefuse::cpu::HWY_NAMESPACE {

// One row's weights for one group, in a checkpoint's layout. They fill the group unless K is ragged.
struct SourceRun {
  // A copy: packing stores bytes, which for all the compiler knows could overwrite a matrix held by reference.
  formats::Matrix matrix;
  int expert;
  int row;
  int col;
  int count;
  int lead;  // the group's columns that come before `col`

  template <class Traits>
  [[nodiscard]] HWY_INLINE float scale() const {
    return Traits::scale(matrix, expert, row, col);
  }

  // The stored byte of an E4M3 or E8M0 scale.
  template <class Traits>
  [[nodiscard]] HWY_INLINE std::uint8_t scale_byte() const {
    return formats::load_as<std::uint8_t>(matrix.scales.data, Traits::scale_offset(matrix, expert, row, col));
  }

  // Of those stored elements that hold the run, at kCodeBits a weight.
  template <class Element, int kCodeBits>
  [[nodiscard]] HWY_INLINE Element stored(int index) const {
    const std::int64_t first = formats::offset_of(matrix.data, expert, row, col * kCodeBits / (8 * sizeof(Element)));
    return formats::load_as<Element>(matrix.data.data, first + (index * matrix.data.col_stride));
  }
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
