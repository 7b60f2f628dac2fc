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
using Shorts = hn::Vec<hn::Rebind<std::uint16_t, decltype(kFloats)>>;
using Bytes = hn::Vec<decltype(kBytes)>;
using Quad = std::array<Floats, kQuadVectors>;

HWY_INLINE void prefetch(const void* first, std::size_t offset, std::size_t bytes) {
  for (std::size_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(static_cast<const char*>(first) + offset + i);
}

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

HWY_INLINE Shorts load_shorts(const std::uint16_t* from) { return hn::LoadU(kNarrow<std::uint16_t>, from); }

HWY_INLINE Floats widen_f16(Shorts bits) { return hn::PromoteTo(kFloats, hn::BitCast(kNarrow<hwy::float16_t>, bits)); }

// What a decoded E4M3 number must still be multiplied by.
inline constexpr float kE4m3Unit = 256;

// From each lane's high byte. E4M3's fields, moved one bit down behind the sign, make an F16 of the value over 256,
// subnormals included.
HWY_INLINE Floats widen_e4m3(Shorts bits) {
  const auto moved = hn::ShiftRight<1>(hn::BitCast(kNarrow<std::int16_t>, bits));
  return widen_f16(hn::And(hn::BitCast(kNarrow<std::uint16_t>, moved), hn::Set(kNarrow<std::uint16_t>, 0xBF80)));
}

HWY_INLINE Floats load_e4m3(const std::uint8_t* from) {
  return widen_e4m3(hn::ShiftLeft<8>(hn::PromoteTo(kNarrow<std::uint16_t>, hn::LoadU(kNarrow<std::uint8_t>, from))));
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
