// BF16 panels: a word holds two columns of a row, so either is one shift or mask away from FP32.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::Bf16> {
  static constexpr int kCols = 64;
  static constexpr int kUnroll = 4;

  struct Group {
    std::array<PerRow<std::uint32_t>, kCols / 2> pairs;
  };

  static void pack(const SourceRun& run, int row, Group& group) {
    run.for_each_stored<std::uint16_t, 16>(
        [&](unsigned col, std::uint32_t bits) { group.pairs[col / 2][row] |= bits << (col % 2 * 16); });
  }

  static HWY_INLINE Floats load_even(const std::uint32_t* pairs) { return low_bf16(hn::LoadU(kWords, pairs)); }
  static HWY_INLINE Floats load_odd(const std::uint32_t* pairs) { return high_bf16(hn::LoadU(kWords, pairs)); }

  static HWY_INLINE Quad weights(const Group& group, unsigned col, int lane) {
    const PerRow<std::uint32_t>& pairs = group.pairs[col / 2];
    return col % 2 == 0 ? load_quad<load_even>(pairs, lane) : load_quad<load_odd>(pairs, lane);
  }

  static HWY_INLINE Quad scales(const Group& /*group*/, int /*lane*/) { return quad_of_ones(); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
