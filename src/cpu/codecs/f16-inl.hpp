// F16 panels.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::F16> {
  static constexpr int kCols = 64;
  static constexpr int kStepCols = 2;
  static constexpr float kUnit = 1;

  struct Group {
    std::array<PerRow<std::uint16_t>, kCols> columns;
  };

  static void pack(const SourceRun<formats::F16>& run, int row, Group& group) {
    for (int col = 0; col < run.count; ++col) group.columns[col][row] = run.element(col);
  }

  static HWY_INLINE Floats load_f16(const std::uint16_t* from) { return widen_f16(load_shorts(from)); }

  static HWY_INLINE Quad weights(const Group& group, Place at) {
    return load_quad<load_f16>(group.columns[(at.step * kStepCols) + at.col], at.lane);
  }

  static HWY_INLINE Quad scales(const Group& /*group*/, int /*lane*/) { return quad_of_ones(); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
