// NF3 panels. A weight is its level times its scale rounded to BF16, so here the scale cannot wait for the sum.

namespace moefuse::cpu::HWY_NAMESPACE {

template <>
struct Codec<formats::Nf3> {
  static constexpr int kCols = formats::Nf3::kGroup;
  static constexpr int kUnroll = 8;
  static constexpr unsigned kBits = formats::Nf3::kCodeBits;
  static constexpr Levels kLevels{0xBF80, 0xBF1B, 0xBEB6, 0xBE03, 0x3E03, 0x3EB6, 0x3F1B, 0x3F80};

  struct Group {
    PerRow<std::uint8_t> scales;
    std::array<CodeColumn, kCols * kBits / 8> bytes;  // the checkpoint's: a row's codes are a little-endian bit string
  };

  static void pack(const SourceRun& run, int row, Group& group) {
    group.scales[row] = formats::float_to_e4m3(run.scale<formats::Nf3>());
    if (!run.matrix->unpacked_codes) {
      run.for_each_stored<std::uint8_t, kBits>([&](int i, std::uint8_t byte) { group.bytes[i][row] = byte; });
      return;
    }
    run.for_each_stored<std::uint8_t, 8>([&](unsigned col, unsigned code) {
      const unsigned bit = col * kBits;
      const unsigned window = code << (bit % 8);
      group.bytes[bit / 8][row] |= window & 0xFF;
      if (window > 0xFF) group.bytes[(bit / 8) + 1][row] |= window >> 8;
    });
  }

  static HWY_INLINE Bytes codes(const Group& group, unsigned col, int lane) {
    const unsigned in_word = col % 8 * kBits;
    const CodeColumn* bytes = &group.bytes[(col / 8 * kBits) + (in_word / 8)];
    const Bytes first = bytes[0].slice(lane);
    switch (const int shift = static_cast<int>(in_word % 8)) {
      case 6: return hn::Or(bit_field<0b011>(first, 6), bit_field<0b100>(bytes[1].slice(lane), -2));
      case 7: return hn::Or(bit_field<0b001>(first, 7), bit_field<0b110>(bytes[1].slice(lane), -1));
      default: return bit_field<0b111>(first, shift);
    }
  }

  static HWY_INLINE Quad weights(const Group& group, unsigned col, int lane) {
    const Quad levels = kLevels.look_up(codes(group, col, lane));
    const Quad scales = load_quad<load_e4m3>(group.scales, lane);
    return {bf16_product(levels[0], scales[0]), bf16_product(levels[1], scales[1]), bf16_product(levels[2], scales[2]),
            bf16_product(levels[3], scales[3])};
  }

  static HWY_INLINE Quad scales(const Group& /*group*/, int /*lane*/) { return quad_of_ones(); }
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
