// FP8 panels. Every row has its own copy of each scale, so all block shapes and origins decode alike.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::Fp8> {
  static constexpr int kCols = 128;
  static constexpr int kStepCols = 2;
  static constexpr float kUnit = kE4m3Unit;

  struct Group {
    PerRow<float> scales;
    std::array<PerRow<std::uint16_t>, kCols / 2> pairs;  // an even column in the low byte, the next in the high one
  };

  static void pack(const SourceRun<formats::Fp8>& run, int row, Group& group) {
    group.scales[row] = run.scale();
    PerRow<std::uint16_t>* pairs = &group.pairs[run.lead / 2];
    for (int pair = 0; pair < run.count / 2; ++pair) pairs[pair][row] = static_cast<std::uint16_t>(run.pair(pair));
  }

  static HWY_INLINE Floats load_even(const std::uint16_t* pairs) {
    return widen_e4m3(hn::ShiftLeft<8>(load_shorts(pairs)));
  }
  static HWY_INLINE Floats load_odd(const std::uint16_t* pairs) { return widen_e4m3(load_shorts(pairs)); }

  static HWY_INLINE Quad weights(const Group& group, Place at) {
    const PerRow<std::uint16_t>& pairs = group.pairs[at.step];
    return at.col == 0 ? load_quad<load_even>(pairs, at.lane) : load_quad<load_odd>(pairs, at.lane);
  }

  static HWY_INLINE Quad scales(const Group& group, int lane) { return load_quad<load_f32>(group.scales, lane); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
