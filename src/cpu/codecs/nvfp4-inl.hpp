// NVFP4 panels. The global scale is applied to the finished sums.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::Nvfp4> {
  static constexpr int kCols = formats::Nvfp4::kGroup;
  static constexpr int kUnroll = 4;

  struct Group {
    PerRow<std::uint8_t> scales;
    Nibbles<kCols> nibbles;
  };

  static void pack(const SourceRun& run, int row, Group& group) {
    group.scales[row] = formats::float_to_e4m3(run.scale<formats::Nvfp4>());
    group.nibbles.pack(run, row);
  }

  static HWY_INLINE Quad weights(const Group& group, unsigned col, int lane) {
    return kE2m1Levels.look_up(group.nibbles.codes(col, lane));
  }

  static HWY_INLINE Quad scales(const Group& group, int lane) { return load_quad<load_e4m3>(group.scales, lane); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
