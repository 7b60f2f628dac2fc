// NF3 panels. A weight is its level times its scale rounded to BF16, so here the scale cannot wait for the sum.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::Nf3> {
  static constexpr int kCols = formats::Nf3::kGroup;
  static constexpr int kStepCols = 8;
  static constexpr float kUnit = kE4m3Unit;
  static constexpr int kBits = formats::Nf3::kCodeBits;
  static constexpr Levels kLevels{0xBF80, 0xBF1B, 0xBEB6, 0xBE03, 0x3E03, 0x3EB6, 0x3F1B, 0x3F80};

  struct Group {
    PerRow<std::uint8_t> scales;
    std::array<CodeColumn, kCols * kBits / 8> bytes;  // the checkpoint's: a row's codes are a little-endian bit string
  };

  static void pack(const SourceRun<formats::Nf3>& run, int row, Group& group) {
    group.scales[row] =
        run.matrix.scales.dtype == DType::kE4M3 ? run.scale_byte() : formats::float_to_e4m3(run.scale());
    if (!run.unpacked()) {
      for (int i = 0; i < kCols * kBits / 8; ++i) group.bytes[i][row] = run.element(i);
      return;
    }
    for (int step = 0; step < kCols / kStepCols; ++step) {
      int word = 0;
      for (int i = 0; i < kStepCols; ++i) word |= run.element((step * kStepCols) + i) << (i * kBits);
      for (int i = 0; i < kBits; ++i) group.bytes[(step * kBits) + i][row] = static_cast<std::uint8_t>(word >> (i * 8));
    }
  }

  static HWY_INLINE Bytes codes(const Group& group, Place at) {
    const int bit = at.col * kBits;
    const CodeColumn* bytes = &group.bytes[(at.step * kBits) + (bit / 8)];
    const Bytes first = bytes[0].slice(at.lane);
    switch (const int shift = bit % 8) {
      case 6: return hn::Or(bit_field<0b011>(first, 6), bit_field<0b100>(bytes[1].slice(at.lane), -2));
      case 7: return hn::Or(bit_field<0b001>(first, 7), bit_field<0b110>(bytes[1].slice(at.lane), -1));
      default: return bit_field<0b111>(first, shift);
    }
  }

  static HWY_INLINE Quad weights(const Group& group, Place at) {
    const Quad levels = kLevels.look_up(codes(group, at));
    const Quad scales = load_quad<load_e4m3>(group.scales, at.lane);
    return {bf16_product(levels[0], scales[0]), bf16_product(levels[1], scales[1]), bf16_product(levels[2], scales[2]),
            bf16_product(levels[3], scales[3])};
  }

  static HWY_INLINE Quad scales(const Group& /*group*/, int /*lane*/) { return quad_of_ones(); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
