// The one main loop: a warpgroup decodes two units of weights a step and multiplies them with the stage's tokens.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/experts/codecs/codec.cuh"
#include "cuda/experts/pipeline.cuh"
#include "cuda/experts/wgmma.cuh"

namespace moefuse::cuda {

// A thread's sums for its warpgroup's strips. All widths up to kCapacity use the front of the same registers, and so
// share one epilogue.
template <int kStripCount, int kTokens>
struct Sums {
  static constexpr int kStrips = kStripCount;
  static constexpr int kCapacity = kTokens;
  float values[kStrips][kCapacity / 2];
};

// A consumer thread's place in the block and in the ring of stages.
template <class Codec>
struct Consumer {
  SharedMemory<Codec>& shared;
  int warpgroup;
  typename SharedMemory<Codec>::StageCursor stage;
};

// What the loop needs of a tile, in uniform registers.
struct TileShape {
  int tokens;
  int units;
  int ways;
  bool token_scales;  // the input came in FP8, with a scale for each unit
  bool unfoldable;    // see ExpertHeader
};

// Walks a tile's stages a step at a time. A step is one unit for each of the warpgroup's two wgmma slots: of two
// strips or, when kWays slots share a strip, the next two of one.
template <class Codec, int kWidth, int kWays>
class StepCursor {
 public:
  struct Operands {
    const std::byte* weights;
    std::uint32_t tokens;  // a shared address over 16
    const float4* token_scales;
  };

  MOEFUSE_DEVICE StepCursor(Consumer<Codec>& consumer, int units) : consumer_(consumer), left_(units) {
    wait_for_stage();
  }

  [[nodiscard]] MOEFUSE_DEVICE Operands operands(int slot) const {
    const std::byte* stage = consumer_.shared.stages[consumer_.stage.index()];
    const int among_slots = (2 * consumer_.warpgroup) + slot;
    const int strip = kWays == 2 ? consumer_.warpgroup : kWays == 1 ? among_slots : 0;
    const int unit = position_ + (kWays == 2 ? slot : kWays == 4 ? among_slots : 0);
    const std::byte* scales = stage + Layout::scales_offset(kWidth, kStageUnits) + (unit * Layout::scale_bytes(kWidth));
    return {.weights = stage + Layout::weights_offset(kWidth, kStageUnits) +
                       (((strip * kStageUnits) + unit) * Codec::kUnitBytes),
            .tokens = (shared_address(stage) + (unit * Layout::token_bytes(kWidth))) >> 4,
            .token_scales = reinterpret_cast<const float4*>(scales) + (threadIdx.x % 4)};
  }

  // Moves to the next step and waits for its data. False at the end of the tile.
  MOEFUSE_DEVICE bool advance() {
    left_ -= kWays;
    position_ += kWays;
    passed_ = -1;
    if (kStageUnits == kWays || position_ == kStageUnits || left_ <= 0) {
      passed_ = consumer_.stage.index();
      position_ = 0;
      consumer_.stage.advance();
      if (left_ > 0) wait_for_stage();
    }
    return left_ > 0;
  }

  // Once the previous step's wgmmas are done: hands back its stage, if that was the stage's last step.
  MOEFUSE_DEVICE void release() const {
    if (passed_ >= 0 && elect_one()) consumer_.shared.empty[passed_].arrive();
  }

 private:
  using Layout = StageLayout<Codec>;
  static constexpr int kStageUnits = Layout::stage_units(kWidth, kWays);

  MOEFUSE_DEVICE void wait_for_stage() const {
    consumer_.shared.full[consumer_.stage.index()].wait(consumer_.stage.parity());
    ptx::fence_proxy_async(ptx::space_shared);  // wgmma reads what cp.async wrote
  }

  Consumer<Codec>& consumer_;
  int left_;          // units of the strip, from this step on
  int position_ = 0;  // units into the stage
  int passed_ = -1;   // the stage that the last advance left, if it left one
};

template <class Codec, int kWidth, int kWays>
class MainLoop {
 public:
  using Layout = StageLayout<Codec>;

  MOEFUSE_DEVICE MainLoop(Consumer<Codec>& consumer, const TileShape& tile, float* first_sums, float* second_sums)
      : steps_(consumer, tile.units),
        tile_(tile),
        thread_(thread_index() % kWarpgroupThreads),
        first_sums_(first_sums),
        second_sums_(second_sums) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) first_sums[i] = second_sums[i] = 0;
    pin_sums();
  }

  // One slot's weights are decoded while the other's wgmmas run, and each wait frees the registers that the next decode
  // fills. Both decodes sit behind a branch. That stops ptxas from moving them across the waits, and makes it see the
  // registers in flight as carried around the loop, where it would otherwise keep every width's alive at once.
  MOEFUSE_DEVICE void run()
    requires(!Layout::kSumsUnitsApart)
  {
    Fragments first_weights;
    Fragments second_weights = {};
    decode(steps_.operands(0), first_weights);
    bool more = true;
#pragma unroll 1
    while (more) {
      const Operands second = steps_.operands(1);
      const auto loaded = Codec::load(second.weights, thread_);
      issue<kUnitSteps>(first_sums_, first_weights, steps_.operands(0).tokens, true);
      wgmma_wait<1>();
      steps_.release();
      more = steps_.advance();
      const auto next = Codec::load(steps_.operands(0).weights, thread_);  // unused after the last step
      if (opaque(tile_.units) > 0) Codec::decode(loaded, second_weights);
      issue<kUnitSteps>(second_sums_, second_weights, second.tokens, true);
      wgmma_wait<1>();
      if (more) decode(next, first_weights);
    }
    wgmma_wait<0>();
    steps_.release();
    pin_sums();
  }

  // Each unit is summed apart and then added in FP32: block scales change from unit to unit, and the FP8 tensor cores
  // truncate long sums.
  MOEFUSE_DEVICE void run()
    requires(Layout::kSumsUnitsApart)
  {
    if (Layout::kTokenScales && (tile_.token_scales || tile_.unfoldable)) return run_general();
    // The narrower the tile, the more registers are left for overlap.
    constexpr bool kBothInFlight = kWidth <= 64;
    constexpr bool kDecodeAhead = kBothInFlight || (Codec::kMaxFoldedDrop > 0 && kWidth <= 104);
    Fragments first_weights;
    Fragments second_weights;
    float parts[2][kSums];
    float* second_part = parts[kBothInFlight ? 1 : 0];
    if constexpr (kDecodeAhead) decode(steps_.operands(0), first_weights);
    bool more = true;
#pragma unroll 1
    while (more) {
      const Operands first = steps_.operands(0);
      const Operands second = steps_.operands(1);
      if constexpr (!kDecodeAhead) decode(first, first_weights);
      const float2 first_scales = unit_scales(first);
      issue<kUnitSteps>(parts[0], first_weights, first.tokens, false);
      more = steps_.advance();
      if constexpr (kDecodeAhead) decode(second, second_weights);
      if constexpr (kBothInFlight) issue<kUnitSteps>(second_part, second_weights, second.tokens, false);
      wgmma_wait<kBothInFlight ? 1 : 0>();
      add_part(parts[0], first_scales, nullptr, first_sums_);
      if constexpr (!kDecodeAhead) decode(second, second_weights);
      const float2 second_scales = unit_scales(second);
      if constexpr (!kBothInFlight) issue<kUnitSteps>(second_part, second_weights, second.tokens, false);
      if (kDecodeAhead && more) decode(steps_.operands(0), first_weights);
      wgmma_wait<0>();
      add_part(second_part, second_scales, nullptr, second_sums_);
      steps_.release();
    }
  }

 private:
  using Operands = typename StepCursor<Codec, kWidth, kWays>::Operands;
  static constexpr int kSums = kWidth / 2;

  MOEFUSE_DEVICE void pin_sums() const {
    pin_first<kSums>(first_sums_);
    pin_first<kSums>(second_sums_);
  }

  template <int kSteps>
  static MOEFUSE_DEVICE void pin_weights(std::uint32_t (*weights)[4]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) pin_first<4>(weights[step]);
  }

  template <class Loaded>
  static MOEFUSE_DEVICE void decode(const Loaded& loaded, Fragments& weights) {
    Codec::decode(loaded, weights);
    pin_weights<kUnitSteps>(weights);
  }
  MOEFUSE_DEVICE void decode(const Operands& unit, Fragments& weights) const {
    decode(Codec::load(unit.weights, thread_), weights);
  }

  template <int kSteps>
  static MOEFUSE_DEVICE void issue(float* sums, std::uint32_t (*weights)[4], std::uint32_t tokens, bool add) {
    pin_weights<kSteps>(weights);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Wgmma<kWidth>::template run<Codec::kOperand>(sums, weights[step], token_descriptor(tokens + (2 * step)),
                                                   add || step > 0);
    }
    wgmma_commit();
  }

  // The rarer cases, without overlap.
  MOEFUSE_DEVICE void run_general() {
    bool more = true;
#pragma unroll 1
    while (more) {
      general_unit(steps_.operands(0), first_sums_);
      general_unit(steps_.operands(1), second_sums_);
      more = steps_.advance();
      steps_.release();
    }
  }

  MOEFUSE_DEVICE void general_unit(const Operands& unit, float* sums) const {
    float part[kSums];
    const float4* token_scales = tile_.token_scales ? unit.token_scales : nullptr;
    if constexpr (Codec::kMaxFoldedDrop > 0) {
      if (tile_.unfoldable) {  // every wgmma is summed and scaled apart
#pragma unroll 1
        for (int step = 0; step < kUnitSteps; ++step) {
          std::uint32_t weights[4];
          const float2 factors = Codec::decode_step(Codec::load(unit.weights, thread_), step, weights);
          issue<1>(part, &weights, unit.tokens + (2 * step), false);
          wgmma_wait<0>();
          add_part(part, factors, token_scales, sums);
        }
        return;
      }
    }
    Fragments weights;
    decode(unit, weights);
    issue<kUnitSteps>(part, weights, unit.tokens, false);
    wgmma_wait<0>();
    add_part(part, unit_scales(unit), token_scales, sums);
  }

  MOEFUSE_DEVICE float2 unit_scales(const Operands& unit) const {
    if constexpr (Codec::kUnitScales) return Codec::unit_scales(unit.weights, thread_);
    return {1, 1};
  }

  static MOEFUSE_DEVICE void add_part(float* part, float2 row_scales, const float4* token_scales, float* sums) {
    pin_first<kSums>(part);
#pragma unroll
    for (int first = 0; first < kSums; first += 8) {
      const float4 tokens = token_scales != nullptr ? token_scales[first / 2] : float4{1, 1, 1, 1};
#pragma unroll
      for (int i = 0; i < 8 && first + i < kSums; ++i) {
        const float token_scale = i < 4 ? (i % 2 == 0 ? tokens.x : tokens.y) : (i % 2 == 0 ? tokens.z : tokens.w);
        const float row_scale = i / 2 % 2 == 0 ? row_scales.x : row_scales.y;
        sums[first + i] = fmaf(part[first + i], token_scale * row_scale, sums[first + i]);
      }
    }
    pin_first<kSums>(sums);
  }

  StepCursor<Codec, kWidth, kWays> steps_;
  const TileShape& tile_;
  int thread_;
  float* first_sums_;
  float* second_sums_;
};

// Runs the narrowest loop that holds the tile's tokens, found by bisection.
template <int kWays, int kNarrowest, int kWidest, class Codec, class Sums>
MOEFUSE_DEVICE void multiply_tile(Consumer<Codec>& consumer, const TileShape& tile, Sums& sums) {
  constexpr int kMiddle = (kNarrowest + kWidest) / (2 * kWidthStep) * kWidthStep;
  if constexpr (kNarrowest == kWidest) {
    MainLoop<Codec, kWidest, kWays>(consumer, tile, sums.values[0], sums.values[Sums::kStrips - 1]).run();
    // The unused sums get a value here, or the compiler would give them one ahead of the loop and hold their registers.
#pragma unroll
    for (auto& strip : sums.values) {
#pragma unroll
      for (int i = kWidest / 2; i < Sums::kCapacity / 2; ++i) asm volatile("mov.b32 %0, 0;" : "=f"(strip[i]));
    }
  } else if (tile.tokens <= kMiddle) {
    multiply_tile<kWays, kNarrowest, kMiddle>(consumer, tile, sums);
  } else {
    multiply_tile<kWays, kMiddle + kWidthStep, kWidest>(consumer, tile, sums);
  }
}

}  // namespace moefuse::cuda
