// BF16 panels: a word holds two columns of a row, so either is one shift or mask away from FP32.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::Bf16> {
  static constexpr int kCols = 64;
  static constexpr int kStepCols = 2;
  static constexpr float kUnit = 1;

  struct Group {
    std::array<PerRow<std::uint32_t>, kCols / 2> pairs;
  };

  static void pack(const SourceRun<formats::Bf16>& run, int row, Group& group) {
    for (int pair = 0; pair < run.count / 2; ++pair) group.pairs[pair][row] = run.pair(pair);
  }

  static HWY_INLINE Floats load_even(const std::uint32_t* pairs) { return low_bf16(hn::LoadU(kWords, pairs)); }
  static HWY_INLINE Floats load_odd(const std::uint32_t* pairs) { return high_bf16(hn::LoadU(kWords, pairs)); }

  static HWY_INLINE Quad weights(const Group& group, Place at) {
    const PerRow<std::uint32_t>& pairs = group.pairs[at.step];
    return at.col == 0 ? load_quad<load_even>(pairs, at.lane) : load_quad<load_odd>(pairs, at.lane);
  }

  static HWY_INLINE Quad scales(const Group& /*group*/, int /*lane*/) { return quad_of_ones(); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
