// The one epilogue: scales a tile's sums, adds biases, applies the activation and stores 16-bit rows, straight from
// the registers. The packed order of the rows makes each thread's channels adjacent, so nothing is transposed.
#pragma once

#include <cstdint>

#include "cuda/experts/activations.cuh"
#include "cuda/experts/main_loop.cuh"
#include "cuda/experts/pairs.cuh"

namespace moefuse::cuda {

template <class Codec, class Sums>
class Epilogue {
 public:
  using Slot = typename SharedMemory<Codec>::Slot;

  MOEFUSE_DEVICE Epilogue(const ExpertsParams& params, const Consumer<Codec>& consumer, const Slot& slot, Sums& sums)
      : params_(params),
        product_(params.products[slot.tile.projection()]),
        consumer_(consumer),
        slot_(slot),
        sums_(sums.values),
        thread_(thread_index() % kWarpgroupThreads),
        tokens_(warp_uniform(slot.tile.tokens)),
        strip_(Sums::kStrips * consumer.warpgroup) {}

  MOEFUSE_DEVICE void run() {
    if (Sums::kStrips == 1 && slot_.tile.ways == 4) add_partial_sums();
    if (strip_ >= slot_.tile.strips) return;
    if (product_.tokens.source_factors != nullptr) scale_tokens(slot_.source_factors);
    if (product_.tokens.sorted_factors != nullptr) scale_tokens(slot_.sorted_factors);
    if (slot_.tile.phase == Phase::kDown) return store(Identity{});
    with_activation(params_.activation, slot_.header,
                    [&](auto function) __attribute__((always_inline)) { store(function); });
  }

 private:
  static constexpr DType kType = Codec::kRowType;

  // Both warpgroups summed a part of K for the same strip. The first takes the total; the second has no strip left.
  MOEFUSE_DEVICE void add_partial_sums() {
    auto& partial = consumer_.shared.partial_sums;
    constexpr int kCount = max_tokens_for(1) / 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (consumer_.warpgroup == 1) partial[i][thread_] = sums_[0][i];
    }
    sync_threads(kConsumerBarrier, kConsumerThreads);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums_[0][i] += partial[i][thread_];
    sync_threads(kConsumerBarrier, kConsumerThreads);  // before the next tile's parts overwrite these
  }

  // Calls visit(i, offset) for each token of this thread: sums[i] and sums[i + 2] are its two halves, and `offset` is
  // its distance from the thread's first token. It stops between groups of 16, so a group's work can interleave.
  template <class Visit>
  MOEFUSE_DEVICE void for_each_token(Visit visit) const {
#pragma unroll
    for (int group = 0; group < Sums::kCapacity; group += 16) {
      if (group >= tokens_) break;
#pragma unroll
      for (int n = 0; n < 4; ++n) visit((group / 2) + (n / 2 * 4) + (n % 2), group + (n / 2 * 8) + (n % 2));
    }
  }
  [[nodiscard]] MOEFUSE_DEVICE int first_token() const { return thread_ % 4 * 2; }

  MOEFUSE_DEVICE void scale_tokens(const float* factors) {
    for_each_token([&](int i, int offset) {
      const float factor = factors[first_token() + offset];
#pragma unroll
      for (auto& strip : sums_) {
        strip[i] *= factor;
        strip[i + 2] *= factor;
      }
    });
  }

  template <class Function>
  MOEFUSE_DEVICE void store(Function function) const {
    constexpr bool kGated = requires(float gate, float up) { function(gate, up); };
    const int quad = thread_ / 4;
    const int channel = channel_of(kGated, slot_.tile.first_strip + strip_, quad, 0);
    const int live_tokens = channel < product_.out_cols ? tokens_ - first_token() : 0;
    const auto stride = static_cast<std::uint32_t>(product_.out_stride);
    std::uint16_t* out = product_.out + ((slot_.tile.row + first_token()) * product_.out_stride) + channel;

    float2 scales[2];
    float2 biases[2] = {};
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
      const int row = row_index(strip_ + strip, quad, 0);
      scales[strip] = reinterpret_cast<const float2&>(slot_.row_scales[row]);
      if (product_.weights.biases_offset != 0) biases[strip] = reinterpret_cast<const float2&>(slot_.row_biases[row]);
    }

    for_each_token([&](int i, int offset) {
      const auto lower = [&](int strip) { return fmaf(sums_[strip][i], scales[strip].x, biases[strip].x); };
      const auto upper = [&](int strip) { return fmaf(sums_[strip][i + 2], scales[strip].y, biases[strip].y); };
      std::uint16_t* to = out + (std::uint64_t{stride} * offset);
      const bool live = offset < live_tokens;
      if constexpr (kGated) {
        const auto value = [&](int strip) { return function(lower(strip), upper(strip)); };
        if constexpr (Sums::kStrips == 2) store_if(live, to, pack_pair<kType>(value(0), value(1)));
        if constexpr (Sums::kStrips == 1) store_if(live, to, static_cast<std::uint16_t>(pack_pair<kType>(value(0), 0)));
      } else {
        const auto pair = [&](int strip) { return pack_pair<kType>(function(lower(strip)), function(upper(strip))); };
        if constexpr (Sums::kStrips == 2) store_if(live, to, uint2{pair(0), pair(1)});
        if constexpr (Sums::kStrips == 1) store_if(live, to, pair(0));
      }
    });
  }

  const ExpertsParams& params_;
  const Product& product_;
  const Consumer<Codec>& consumer_;
  const Slot& slot_;
  float (&sums_)[Sums::kStrips][Sums::kCapacity / 2];
  int thread_;  // in the warpgroup
  int tokens_;
  int strip_;  // the warpgroup's first, within the tile
};

}  // namespace moefuse::cuda
