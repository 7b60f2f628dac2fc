// F16 panels.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::F16> {
  static constexpr int kCols = 64;
  static constexpr int kUnroll = 2;

  struct Group {
    std::array<PerRow<std::uint16_t>, kCols> columns;
  };

  static void pack(const SourceRun& run, int row, Group& group) {
    run.for_each_stored<std::uint16_t, 16>([&](int col, std::uint16_t bits) { group.columns[col][row] = bits; });
  }

  static HWY_INLINE Floats load_f16(const std::uint16_t* from) {
    return widen_f16(hn::LoadU(kNarrow<std::uint16_t>, from));
  }

  static HWY_INLINE Quad weights(const Group& group, unsigned col, int lane) {
    return load_quad<load_f16>(group.columns[col], lane);
  }

  static HWY_INLINE Quad scales(const Group& /*group*/, int /*lane*/) { return quad_of_ones(); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
