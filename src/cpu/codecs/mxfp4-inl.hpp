// MXFP4 panels.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::Mxfp4> {
  static constexpr int kCols = formats::Mxfp4::kGroup;
  static constexpr int kStepCols = Nibbles<kCols>::kStepCols;
  static constexpr float kUnit = 1;

  struct Group {
    PerRow<std::uint8_t> scales;
    Nibbles<kCols> nibbles;
  };

  static void pack(const SourceRun<formats::Mxfp4>& run, int row, Group& group) {
    group.scales[row] = run.scale_byte();
    group.nibbles.pack(run, row);
  }

  // A byte of 0 is 2^-127, whose FP32 form is subnormal.
  static HWY_INLINE Floats load_e8m0(const std::uint8_t* from) {
    const Words exponents = hn::ShiftLeft<23>(hn::PromoteTo(kWords, hn::LoadU(kNarrow<std::uint8_t>, from)));
    return hn::BitCast(kFloats, hn::Max(exponents, hn::Set(kWords, 1U << 22)));
  }

  static HWY_INLINE Quad weights(const Group& group, Place at) { return kE2m1Levels.look_up(group.nibbles.codes(at)); }

  static HWY_INLINE Quad scales(const Group& group, int lane) { return load_quad<load_e8m0>(group.scales, lane); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
