// FP8 panels. Every row has its own copy of each scale, so all block shapes and origins decode alike.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::Fp8> {
  static constexpr int kCols = 128;
  static constexpr int kStepCols = 2;
  static constexpr float kUnit = kE4m3Unit;

  struct Group {
    PerRow<float> scales;
    std::array<PerRow<std::uint8_t>, kCols> columns;
  };

  static void pack(const SourceRun& run, int row, Group& group) {
    group.scales[row] = run.scale<formats::Fp8>();
    for (int col = 0; col < run.count; ++col) group.columns[run.lead + col][row] = run.stored<std::uint8_t, 8>(col);
  }

  static HWY_INLINE Quad weights(const Group& group, Place at) {
    return load_quad<load_e4m3>(group.columns[(at.step * kStepCols) + at.col], at.lane);
  }

  static HWY_INLINE Quad scales(const Group& group, int lane) { return load_quad<load_f32>(group.scales, lane); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
