// The vectors that codecs and products work with. Like every -inl file, kernels.cpp includes it once per instruction
// set, so it has no guard.
//
// A Quad is one column of a slice of a panel. Its vector v holds the rows from 16 v + lane, where `lane` steps from 0
// to 16 by the vector's length: one slice with AVX-512, two with AVX2.

namespace moefuse::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr int kQuadVectors = 4;
inline constexpr int kQuadStride = kPanelRows / kQuadVectors;

inline constexpr hn::CappedTag<float, kQuadStride> kFloats;
inline constexpr hn::Repartition<std::uint32_t, decltype(kFloats)> kWords;
inline constexpr hn::Repartition<std::uint16_t, decltype(kFloats)> kHalves;
inline constexpr hn::Repartition<std::uint8_t, decltype(kFloats)> kBytes;
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloats));

// As many lanes as kFloats, of a narrower type.
template <class T>
inline constexpr hn::Rebind<T, decltype(kFloats)> kNarrow;

using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;
using Bytes = hn::Vec<decltype(kBytes)>;
using Quad = std::array<Floats, kQuadVectors>;

// The quad of decode(first of a vector's elements).
template <auto kDecode, class T>
HWY_INLINE Quad load_quad(const PerRow<T>& column, int lane) {
  const T* first = column.data() + lane;
  return {kDecode(first), kDecode(first + kQuadStride), kDecode(first + (2 * kQuadStride)),
          kDecode(first + (3 * kQuadStride))};
}

HWY_INLINE Quad quad_of_ones() {
  const Floats one = hn::Set(kFloats, 1.0F);
  return {one, one, one, one};
}

HWY_INLINE Floats load_f32(const float* from) { return hn::LoadU(kFloats, from); }

HWY_INLINE Floats widen_f16(hn::Vec<decltype(kNarrow<std::uint16_t>)> bits) {
  return hn::PromoteTo(kFloats, hn::BitCast(kNarrow<hwy::float16_t>, bits));
}

// What load_e4m3() must be multiplied by.
inline constexpr float kE4m3Unit = 256;

// E4M3's fields, put at the top of an F16's mantissa and the bottom of its exponent, give the value over 256,
// subnormals included. Sign extension has by then copied the sign into place.
HWY_INLINE Floats load_e4m3(const std::uint8_t* from) {
  const auto bytes = hn::BitCast(kNarrow<std::int8_t>, hn::LoadU(kNarrow<std::uint8_t>, from));
  const auto extended = hn::BitCast(kNarrow<std::uint16_t>, hn::PromoteTo(kNarrow<std::int16_t>, bytes));
  const auto bits = hn::And(hn::ShiftLeft<7>(extended), hn::Set(kNarrow<std::uint16_t>, 0xBF80));
  return widen_f16(bits);
}

// The two BF16 numbers in each word.
HWY_INLINE Floats low_bf16(Words pairs) { return hn::BitCast(kFloats, hn::ShiftLeft<16>(pairs)); }
HWY_INLINE Floats high_bf16(Words pairs) { return hn::BitCast(kFloats, hn::And(pairs, hn::Set(kWords, 0xFFFF'0000U))); }

// a * b rounded to BF16, for factors of at most 12 significant bits between them. With p = a * b, FP32 keeps only the
// top 8 bits of the second term of 65536 p + p, rounded to nearest even; the first term is then taken away exactly.
HWY_INLINE Floats bf16_product(Floats a, Floats b) {
  const Floats rounded_sum = hn::Mul(a, hn::Mul(b, hn::Set(kFloats, 65537.0F)));
  return hn::NegMulAdd(a, hn::Mul(b, hn::Set(kFloats, 65536.0F)), rounded_sum);
}

}  // namespace moefuse::cpu::HWY_NAMESPACE
