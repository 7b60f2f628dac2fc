// NVFP4 panels. The global scale is applied to the finished sums.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::Nvfp4> {
  static constexpr int kCols = formats::Nvfp4::kGroup;
  static constexpr int kStepCols = Nibbles<kCols>::kStepCols;
  static constexpr float kUnit = kE4m3Unit;

  struct Group {
    PerRow<std::uint8_t> scales;
    Nibbles<kCols> nibbles;
  };

  static void pack(const SourceRun<formats::Nvfp4>& run, int row, Group& group) {
    group.scales[row] = run.scale_byte();
    group.nibbles.pack(run, row);
  }

  static HWY_INLINE Quad weights(const Group& group, Place at) { return kE2m1Levels.look_up(group.nibbles.codes(at)); }

  static HWY_INLINE Quad scales(const Group& group, int lane) { return load_quad<load_e4m3>(group.scales, lane); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
