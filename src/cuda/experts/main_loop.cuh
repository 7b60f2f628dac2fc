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
  int thread;  // in the warpgroup
  typename SharedMemory<Codec>::StageCursor stage;
  int fence;
  TRACE(Tracer tr; int waited;)
};

// What the loop needs of a tile, in uniform registers.
struct TileShape {
  int tokens;
  int units;
  int ways;
  int stage_units;
  bool exact;
};

// Walks a tile's stages a step at a time. A step is one unit for each of the warpgroup's two slots.
// kThin: both slots work on one strip, on consecutive units.
template <class Codec, int kWidth, bool kThin>
class StepCursor {
 public:
  struct Operands {
    const std::byte* weights;
    std::uint32_t tokens;  // a shared address over 16
    const float4* token_scales;
  };

  MOEFUSE_DEVICE StepCursor(Consumer<Codec>& consumer, const TileShape& tile)
      : consumer_(consumer), ways_(kThin ? tile.ways : 1), stage_units_(tile.stage_units), left_(tile.units) {
    const int warpgroup = consumer.warpgroup;
    const int strip = ways_ == 1 ? 2 * warpgroup : ways_ == 2 ? warpgroup : 0;
    weights_offset_ = Layout::weights_offset(kWidth, stage_units_) + (strip * stage_units_ * Codec::kUnitBytes);
    first_unit_ = ways_ == 4 ? 2 * warpgroup : 0;
    wait_for_stage();
  }

  [[nodiscard]] MOEFUSE_DEVICE Operands operands(int slot) const {
    const std::byte* stage = consumer_.shared.stages[consumer_.stage.index()];
    const int unit = first_unit_ + position_ + (kThin ? slot : 0);
    const std::byte* scales = stage + Layout::scales_offset(kWidth, stage_units_) + (unit * Layout::scale_bytes(kWidth));
    return {.weights = stage + weights_offset_ + ((unit + (kThin ? 0 : slot * stage_units_)) * Codec::kUnitBytes),
            .tokens = (shared_address(stage) + (unit * Layout::token_bytes(kWidth))) >> 4,
            .token_scales = reinterpret_cast<const float4*>(scales) + (consumer_.thread % 4)};
  }

  // Moves to the next step and waits for its data. False at the end of the tile.
  MOEFUSE_DEVICE bool advance() {
    left_ -= ways_;
    position_ += ways_;
    passed_ = position_ == stage_units_ || left_ <= 0 ? consumer_.stage.index() : -1;
    if (passed_ >= 0) {
      position_ = 0;
      consumer_.stage.advance();
      if (left_ > 0) wait_for_stage();
    }
    return left_ > 0;
  }

  // Once the previous step's wgmmas are done: hands back its stage, if that was the stage's last step.
  MOEFUSE_DEVICE void release() const {
    if (passed_ >= 0 && lane_index() == 0) consumer_.shared.empty[passed_].arrive();
  }

 private:
  using Layout = StageLayout<Codec>;

  MOEFUSE_DEVICE void wait_for_stage() const {
    TRACE(if (!consumer_.shared.full[consumer_.stage.index()].test(consumer_.stage.parity())) { consumer_.waited -= clock();)
    consumer_.shared.full[consumer_.stage.index()].wait(consumer_.stage.parity());
    TRACE(consumer_.waited += clock(); })
    if (consumer_.fence) ptx::fence_proxy_async(ptx::space_shared);  // wgmma reads what cp.async wrote
  }

  Consumer<Codec>& consumer_;
  int ways_;
  int stage_units_;
  int left_;  // units of the strip, from this step on
  int weights_offset_;
  int first_unit_;
  int position_ = 0;  // units into the stage
  int passed_ = -1;
};

template <class Codec, int kWidth, bool kThin>
class MainLoop {
 public:
  using Layout = StageLayout<Codec>;

  MOEFUSE_DEVICE MainLoop(Consumer<Codec>& consumer, const TileShape& tile, float* first_sums, float* second_sums)
      : steps_(consumer, tile), thread_(consumer.thread), first_sums_(first_sums), second_sums_(second_sums) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) first_sums[i] = second_sums[i] = 0;
    pin_sums();
  }

  // One slot's weights are decoded while the other's wgmmas run. Each step ends with nothing in flight, or ptxas would
  // keep every width's operand registers alive at once; the other warpgroup fills that gap. ptxas also reorders
  // arithmetic freely within a basic block, so each decode sits behind a branch.
  MOEFUSE_DEVICE void run()
    requires(!Layout::kSumsUnitsApart)
  {
    Fragments first_weights;
    Fragments second_weights;
    decode(steps_.operands(0), first_weights);
    bool more = true;
#pragma unroll 1
    while (more) {
      const Operands second = steps_.operands(1);
      const auto loaded = Codec::load(second.weights, thread_);
      issue<kUnitSteps>(first_sums_, first_weights, steps_.operands(0).tokens, true);
      more = steps_.advance();
      Codec::decode(loaded, second_weights);
      const auto next = Codec::load(steps_.operands(0).weights, thread_);  // unused after the last step
      issue<kUnitSteps>(second_sums_, second_weights, second.tokens, true);
      wgmma_wait<1>();
      if (more) {
        Codec::decode(next, first_weights);
        pin_weights<kUnitSteps>(first_weights);
      }
      wgmma_wait<0>();
      steps_.release();
    }
    pin_sums();
  }

  // Each unit is summed apart and then added in FP32: scales change from unit to unit, and the FP8 tensor cores
  // truncate long sums. The narrower the tile, the more registers are left for overlap.
  MOEFUSE_DEVICE void run()
    requires(Layout::kSumsUnitsApart)
  {
    constexpr bool kBothInFlight = kWidth <= 72;
    constexpr bool kDecodeAhead = kWidth <= (Codec::kMaxFoldedDrop ? 96 : 112);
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
      issue<kUnitSteps>(parts[0], first_weights, first.tokens, false);
      more = steps_.advance();
      if constexpr (kDecodeAhead) decode(second, second_weights);
      if constexpr (kBothInFlight) issue<kUnitSteps>(second_part, second_weights, second.tokens, false);
      wgmma_wait<kBothInFlight ? 1 : 0>();
      add_scaled(parts[0], first, unit_scales(first), first_sums_);
      if constexpr (!kDecodeAhead) decode(second, second_weights);
      if constexpr (!kBothInFlight) issue<kUnitSteps>(second_part, second_weights, second.tokens, false);
      if (kDecodeAhead && more) decode(steps_.operands(0), first_weights);
      wgmma_wait<0>();
      add_scaled(second_part, second, unit_scales(second), second_sums_);
      __syncwarp();  // every lane has read its scales
      steps_.release();
    }
  }

  // For an expert whose scales do not fold into its operands.
  MOEFUSE_DEVICE void run_exact() {
    bool more = true;
#pragma unroll 1
    while (more) {
      exact_unit(steps_.operands(0), first_sums_);
      exact_unit(steps_.operands(1), second_sums_);
      more = steps_.advance();
      __syncwarp();
      steps_.release();
    }
  }

 private:
  using Operands = typename StepCursor<Codec, kWidth, kThin>::Operands;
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

  MOEFUSE_DEVICE void decode(const Operands& unit, Fragments& weights) const {
    Codec::decode(Codec::load(unit.weights, thread_), weights);
    pin_weights<kUnitSteps>(weights);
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

  // Every wgmma is summed and scaled apart.
  MOEFUSE_DEVICE void exact_unit(const Operands& unit, float* sums) const {
#pragma unroll 1
    for (int step = 0; step < kUnitSteps; ++step) {
      std::uint32_t weights[4];
      float part[kSums];
      const float2 factors = Codec::decode_step(unit.weights, thread_, step, weights);
      issue<1>(part, &weights, unit.tokens + (2 * step), false);
      wgmma_wait<0>();
      add_scaled(part, unit, factors, sums);
    }
  }

  MOEFUSE_DEVICE float2 unit_scales(const Operands& unit) const {
    if constexpr (Codec::kUnitScales) return Codec::unit_scales(unit.weights, thread_);
    return {1, 1};
  }

  static MOEFUSE_DEVICE void add_scaled(float* part, const Operands& unit, float2 row_scales, float* sums) {
    pin_first<kSums>(part);
#pragma unroll
    for (int first = 0; first < kSums; first += 8) {
      const float4 tokens = Layout::kTokenScales ? unit.token_scales[first / 2] : float4{1, 1, 1, 1};
#pragma unroll
      for (int i = 0; i < 8 && first + i < kSums; ++i) {
        const float token_scale = i < 4 ? (i % 2 == 0 ? tokens.x : tokens.y) : (i % 2 == 0 ? tokens.z : tokens.w);
        const float row_scale = i / 2 % 2 == 0 ? row_scales.x : row_scales.y;
        sums[first + i] = fmaf(part[first + i], token_scale * row_scale, sums[first + i]);
      }
    }
    pin_first<kSums>(sums);
  }

  StepCursor<Codec, kWidth, kThin> steps_;
  int thread_;
  float* first_sums_;
  float* second_sums_;
};

// Runs the narrowest loop that holds the tile's tokens, found by bisection.
template <int kNarrowest, int kWidest, class Codec, class Sums>
MOEFUSE_DEVICE void multiply_tile(Consumer<Codec>& consumer, const TileShape& tile, Sums& sums) {
  constexpr int kMiddle = (kNarrowest + kWidest) / (2 * kWidthStep) * kWidthStep;
  if constexpr (kNarrowest == kWidest) {
    MainLoop<Codec, kWidest, Sums::kStrips == 1> loop(consumer, tile, sums.values[0], sums.values[Sums::kStrips - 1]);
    if constexpr (Codec::kMaxFoldedDrop > 0) {
      tile.exact ? loop.run_exact() : loop.run();
    } else {
      loop.run();
    }
    // The unused sums get a value here, or the compiler would give them one ahead of the loop and hold their registers.
#pragma unroll
    for (auto& strip : sums.values) {
#pragma unroll
      for (int i = kWidest / 2; i < Sums::kCapacity / 2; ++i) asm volatile("mov.b32 %0, 0;" : "=f"(strip[i]));
    }
  } else if (tile.tokens <= kMiddle) {
    multiply_tile<kNarrowest, kMiddle>(consumer, tile, sums);
  } else {
    multiply_tile<kMiddle + kWidthStep, kWidest>(consumer, tile, sums);
  }
}

}  // namespace moefuse::cuda
