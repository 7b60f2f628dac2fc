// Decodes codes of up to four bits through a table of BF16 levels, a whole quad from one vector of bytes.

namespace moefuse::cpu::HWY_NAMESPACE {

// Shuffles stay within blocks of 16 bytes, and a block yields four lanes of each vector of the quad: its first eight
// bytes alternate between vectors 0 and 1, the rest between 2 and 3.
constexpr PerRow<std::uint8_t> shuffled_places() {
  PerRow<std::uint8_t> places{};
  for (int row = 0; row < kPanelRows; ++row) {
    const int vector = row / kQuadStride;
    const int lane = row % kQuadStride;
    places[row] = static_cast<std::uint8_t>((lane / 4 * 16) + (vector / 2 * 8) + (lane % 4 * 2) + (vector % 2));
  }
  return places;
}

// A byte for each row, in the order that Levels::look_up() undoes.
class alignas(kCacheLine) CodeColumn {
 public:
  std::uint8_t& operator[](int row) { return bytes_[kPlaces[row]]; }

  [[nodiscard]] HWY_INLINE Bytes slice(int lane) const { return hn::LoadU(kBytes, &bytes_[lane * kQuadVectors]); }

 private:
  static constexpr PerRow<std::uint8_t> kPlaces = shuffled_places();

  PerRow<std::uint8_t> bytes_;
};

// Moves bits towards the low end of each byte (or the other way, for a negative count) and keeps those in kMask.
// x86 has no shift of bytes; the mask also drops what a 16-bit shift brings in from the neighbour.
template <std::uint8_t kMask>
HWY_INLINE Bytes bit_field(Bytes bytes, int shift) {
  const auto halves = hn::BitCast(kHalves, bytes);
  const auto moved = shift == 0  ? halves
                     : shift > 0 ? hn::ShiftRightSame(halves, shift)
                                 : hn::ShiftLeftSame(halves, -shift);
  return hn::And(hn::BitCast(kBytes, moved), hn::Set(kBytes, kMask));
}

// The BF16 values of up to 16 codes, as a table of their low bytes and one of their high bytes.
class Levels {
 public:
  constexpr Levels(std::initializer_list<std::uint16_t> bf16_bits) {
    for (std::size_t code = 0; const std::uint16_t bits : bf16_bits) {
      low_[code] = static_cast<std::uint8_t>(bits);
      high_[code++] = static_cast<std::uint8_t>(bits >> 8);
    }
  }

  [[nodiscard]] HWY_INLINE Quad look_up(Bytes codes) const {
    const Bytes low = hn::TableLookupBytes(hn::LoadDup128(kBytes, low_.data()), codes);
    const Bytes high = hn::TableLookupBytes(hn::LoadDup128(kBytes, high_.data()), codes);
    const Words first = hn::BitCast(kWords, hn::InterleaveLower(kBytes, low, high));
    const Words second = hn::BitCast(kWords, hn::InterleaveUpper(kBytes, low, high));
    return {low_bf16(first), high_bf16(first), low_bf16(second), high_bf16(second)};
  }

 private:
  alignas(16) std::array<std::uint8_t, 16> low_{};
  alignas(16) std::array<std::uint8_t, 16> high_{};
};

inline constexpr Levels kE2m1Levels{0x0000, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040, 0x4080, 0x40C0,
                                    0x8000, 0xBF00, 0xBF80, 0xBFC0, 0xC000, 0xC040, 0xC080, 0xC0C0};

// A group's four-bit codes. Each byte is the checkpoint's: an even column in its low half, the next in its high half.
template <int kCols>
class Nibbles {
 public:
  static constexpr int kStepCols = 4;

  template <class Traits>
  void pack(const SourceRun<Traits>& run, int row) {
    for (int pair = 0; pair < kCols / 2; ++pair) pairs_[pair][row] = run.element(pair);
  }

  [[nodiscard]] HWY_INLINE Bytes codes(Place at) const {
    return bit_field<0x0F>(pairs_[(at.step * (kStepCols / 2)) + (at.col / 2)].slice(at.lane), at.col % 2 * 4);
  }

 private:
  std::array<CodeColumn, kCols / 2> pairs_;
};

}  // namespace moefuse::cpu::HWY_NAMESPACE
