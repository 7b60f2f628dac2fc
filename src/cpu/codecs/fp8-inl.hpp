// FP8 panels. Every row has its own copy of each scale, so all block shapes and origins decode alike.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::Fp8> {
  static constexpr int kCols = 128;
  static constexpr int kUnroll = 2;

  struct Group {
    PerRow<float> scales;
    std::array<PerRow<std::uint8_t>, kCols> columns;
  };

  static void pack(const SourceRun& run, int row, Group& group) {
    group.scales[row] = run.scale<formats::Fp8>();
    PerRow<std::uint8_t>* columns = &group.columns[run.lead];
    run.for_each_stored<std::uint8_t, 8>([&](int col, std::uint8_t code) { columns[col][row] = code; });
  }

  static HWY_INLINE Quad weights(const Group& group, unsigned col, int lane) {
    return load_quad<load_e4m3>(group.columns[col], lane);
  }

  static HWY_INLINE Quad scales(const Group& group, int lane) { return load_quad<load_f32>(group.scales, lane); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
