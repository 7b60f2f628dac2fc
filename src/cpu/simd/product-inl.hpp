// A panel times a few tokens or many. Both paths run accumulate(), so they give the same bits.

namespace moefuse::cpu::HWY_NAMESPACE {

// Up to this many tokens, weights go from the decoder's registers straight into the sums.
inline constexpr int kFusedTokens = 2;
// Beyond, a block of columns is decoded into the L1 cache once, and tiles of tokens fill the registers with sums.
inline constexpr int kBlockCols = 128;
inline constexpr int kTileTokens = kLanes == 16 ? 6 : 3;
inline constexpr int kSmallestGroup = 16;
// The hardware's prefetchers stop at the end of each page, and a burst of prefetches stalls the core. So each step of
// a product also fetches a few bytes of the weights to come.
inline constexpr std::size_t kPrefetchDistance = 4096;

// One group, read from its packed form.
template <class C>
struct PackedGroup {
  static constexpr int kStepCols = C::kStepCols;
  static constexpr int cols() { return C::kCols; }
  [[nodiscard]] HWY_INLINE Quad weights(Place at) const { return C::weights(*group, at); }
  [[nodiscard]] HWY_INLINE Quad scales(int lane) const { return C::scales(*group, lane); }

  HWY_INLINE void fetch_ahead(std::ptrdiff_t step, int lane) const {
    constexpr int kSteps = C::kCols / kStepCols;
    constexpr std::size_t kShare = sizeof(*group) * kLanes / kQuadStride / kSteps;
    // The first slice already touches the whole group.
    constexpr std::size_t kDistance = std::max(kPrefetchDistance, sizeof(*group));
    prefetch(group, kDistance + (((lane / kLanes * kSteps) + step) * kShare), kShare);
  }

  const C::Group* group;
};

// Packed bytes to fetch, spread over the columns that are being multiplied.
struct Upcoming {
  [[nodiscard]] const std::byte* at(std::ptrdiff_t col) const { return first + (col * bytes_per_col); }
  [[nodiscard]] Upcoming from(std::ptrdiff_t col) const { return {at(col), bytes_per_col}; }

  const std::byte* first;
  std::size_t bytes_per_col;
};

// One slice of one group, already decoded.
struct DecodedGroup {
  static constexpr int kStepCols = 4;
  [[nodiscard]] int cols() const { return count; }
  [[nodiscard]] HWY_INLINE const Quad& weights(Place at) const { return columns[(at.step * kStepCols) + at.col]; }
  [[nodiscard]] HWY_INLINE const Quad& scales(int /*lane*/) const { return *group_scales; }

  // Enough lines to keep up with 16-bit weights. A smaller share asks for some lines again, which costs little.
  HWY_INLINE void fetch_ahead(std::ptrdiff_t step, int /*lane*/) const {
    constexpr int kLines = kLanes / 2;
    const std::size_t stride = upcoming.bytes_per_col * kStepCols / kLines;
    for (int i = 0; i < kLines; ++i) __builtin_prefetch(upcoming.at(step * kStepCols) + (i * stride));
  }

  const Quad* columns;
  const Quad* group_scales;
  int count;
  Upcoming upcoming;
};

// Adds one slice of one group to the totals of kTokens tokens. The loops over `sums` are unrolled, so that it lives
// in registers.
template <int kTokens, class Group>
HWY_INLINE void accumulate(const Group& group, int lane, const float* const* operands, int first_col,
                           PerRow<float>* totals) {
  constexpr int kSums = kQuadVectors * kTokens;
  std::array<Floats, kSums> sums;
#pragma GCC unroll 32
  for (int i = 0; i < kSums; ++i) sums[i] = hn::Zero(kFloats);
  std::array<const float*, kTokens> x;
  for (int t = 0; t < kTokens; ++t) x[t] = operands[t] + first_col;

  const std::ptrdiff_t steps = group.cols() / Group::kStepCols;
#pragma GCC unroll 1
  for (std::ptrdiff_t step = 0; step < steps; ++step) {
    group.fetch_ahead(step, lane);
#pragma GCC unroll 8
    for (int col = 0; col < Group::kStepCols; ++col) {
      const Quad& weights = group.weights({step, col, lane});
#pragma GCC unroll 32
      for (int i = 0; i < kSums; ++i) {
        const Floats operand = hn::Set(kFloats, x[i % kTokens][(step * Group::kStepCols) + col]);
        sums[i] = hn::MulAdd(weights[i / kTokens], operand, sums[i]);
      }
    }
  }

  const Quad& scales = group.scales(lane);
#pragma GCC unroll 32
  for (int i = 0; i < kSums; ++i) {
    float* total = totals[i % kTokens].data() + lane + (i / kTokens * kQuadStride);
    hn::Store(hn::MulAdd(sums[i], scales[i / kTokens], hn::Load(kFloats, total)), kFloats, total);
  }
}

template <class C, int kTokens>
void multiply_fused(const PanelProduct& product) {
  const auto* group = reinterpret_cast<const C::Group*>(product.groups);
  const float* const* operands = product.operands.data();
  PerRow<float>* totals = product.sums;
  for (int col = 0, cols = product.cols; col < cols; col += C::kCols, ++group) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kQuadStride; lane += kLanes) {
      accumulate<kTokens>(PackedGroup<C>{group}, lane, operands, col, totals);
    }
  }
}

// Consecutive groups of one slice, in FP32.
struct DecodedBlock {
  std::array<Quad, kBlockCols> columns;
  std::array<Quad, kBlockCols / kSmallestGroup> scales;
  int first_col;
  int groups;
  int group_cols;
  int lane;
};

template <class C>
void decode(const typename C::Group* __restrict groups, DecodedBlock& __restrict block) {
  static_assert(kBlockCols % C::kCols == 0 && C::kCols % kSmallestGroup == 0);
  for (int g = 0, count = block.groups, lane = block.lane; g < count; ++g) {
    block.scales[g] = C::scales(groups[g], lane);
#pragma GCC unroll 1
    for (std::ptrdiff_t step = 0; step < C::kCols / C::kStepCols; ++step) {
#pragma GCC unroll 8
      for (int col = 0; col < C::kStepCols; ++col) {
        block.columns[(g * C::kCols) + (step * C::kStepCols) + col] = C::weights(groups[g], {step, col, lane});
      }
    }
  }
}

// Takes `tokens` tokens, or kTokens if there are more.
template <int kTokens>
void multiply_tile(const DecodedBlock& block, const float* const* operands, int tokens, PerRow<float>* sums,
                   Upcoming upcoming) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_tile<kTokens - 1>(block, operands, tokens, sums, upcoming);
  }
  for (int g = 0; g < block.groups; ++g) {
    const int col = g * block.group_cols;
    const DecodedGroup group{&block.columns[col], &block.scales[g], block.group_cols, upcoming.from(col)};
    accumulate<kTokens>(group, block.lane, operands, block.first_col + col, sums);
  }
}

// Each tile fetches an equal share of the packed bytes that come next.
inline void multiply_block(const DecodedBlock& block, const PanelProduct& product,
                           std::span<const std::byte> upcoming) {
  const int tokens = static_cast<int>(product.operands.size());
  const int tiles = formats::ceil_div(tokens, kTileTokens);
  const Upcoming shares{upcoming.data(), formats::ceil_div<std::size_t>(upcoming.size(), tiles * kBlockCols)};
  for (int tile = 0; tile < tiles; ++tile) {
    const int first = tile * kTileTokens;
    multiply_tile<kTileTokens>(block, &product.operands[first], tokens - first, product.sums + first,
                               shares.from(tile * kBlockCols));
  }
}

template <class C>
void multiply_blocked(const PanelProduct& product) {
  DecodedBlock block;
  block.group_cols = C::kCols;
  const auto* groups = reinterpret_cast<const C::Group*>(product.groups);
  for (block.first_col = 0; block.first_col < product.cols; block.first_col += kBlockCols, groups += block.groups) {
    block.groups = std::min(kBlockCols, product.cols - block.first_col) / C::kCols;
    constexpr std::size_t kSliceBytes = sizeof(*groups) * (kBlockCols / C::kCols) * kLanes / kQuadStride;
    const auto* upcoming = reinterpret_cast<const std::byte*>(groups + block.groups);
    for (block.lane = 0; block.lane < kQuadStride; block.lane += kLanes, upcoming += kSliceBytes) {
      decode<C>(groups, block);
      multiply_block(block, product, {upcoming, kSliceBytes});
    }
  }
}

template <class C>
void multiply(const PanelProduct& product) {
  switch (product.operands.size()) {
    case 1: return multiply_fused<C, 1>(product);
    case kFusedTokens: return multiply_fused<C, kFusedTokens>(product);
    default: return multiply_blocked<C>(product);
  }
}

}  // namespace moefuse::cpu::HWY_NAMESPACE
