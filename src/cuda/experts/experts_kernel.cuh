// The persistent kernel that runs one bank: a thread block per multiprocessor, or a pair, split into roles by warp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/experts/epilogue.cuh"
#include "cuda/experts/main_loop.cuh"
#include "cuda/experts/progress.cuh"
#include "cuda/experts/quantize_rows.cuh"
#include "cuda/experts/token_loader.cuh"
#include "cuda/experts/weight_loader.cuh"

namespace moefuse::cuda {

template <class Codec, class Slot>
MOEFUSE_DEVICE void quantize_tile(const ExpertsParams& params, SharedMemory<Codec>& shared, const Slot& slot) {
  if constexpr (Codec::kRounded != Precision::kBF16) {
    TokenRange rows = split_tokens(slot.tile.tokens, shared.schedule.quantize_items(), slot.tile.first_strip);
    rows.first += slot.tile.row;
    constexpr int kLongestRow = kMaxWidth + 128;  // the limit on I, and the padding ahead of an FP8 shard
    using Consumers = Team<kConsumerThreads, kLongestRow>;
    const Consumers team{.thread = thread_index(), .barrier = kConsumerBarrier, .scratch = shared.row_maxima};
    if (rows.count > 0) {
      RowQuantizer<Codec::kRounded, Consumers>::run(
          params.intermediate, rows, [&](int /*row*/) { return slot.header.down_input_scale; }, team);
    }
  }
}

template <class Sums, class Codec, class Slot>
MOEFUSE_DEVICE void finish_tile(const ExpertsParams& params, Consumer<Codec>& consumer, Slot& slot,
                                std::uint32_t parity, Sums& sums) {
  slot.row_data.wait(parity);
  slot.inputs_ready.wait(parity);
  Epilogue<Codec, Sums>(params, consumer, slot, sums).run();
}

template <class Codec, class Slot>
MOEFUSE_DEVICE void compute_tile(const ExpertsParams& params, Consumer<Codec>& consumer, Slot& slot,
                                 std::uint32_t parity) {
  const Tile& tile = slot.tile;
  const Product& product = params.products[tile.projection()];
  if constexpr (Codec::kMaxFoldedDrop > 0) slot.row_data.wait(parity);  // the header picks the loop
  const TileShape shape{
      .tokens = warp_uniform(tile.tokens),
      .units = warp_uniform(product.weights.units),
      .ways = warp_uniform(tile.ways),
      .token_scales = StageLayout<Codec>::kTokenScales && warp_uniform(product.tokens.scales.data != nullptr) != 0,
      .unfoldable = Codec::kMaxFoldedDrop > 0 && warp_uniform(slot.header.unfoldable[tile.projection()]) != 0};

  constexpr int kNarrow = max_tokens_for(2);
  constexpr int kWidest = StageLayout<Codec>::kMaxWidth;
  if (shape.ways > 1) {
    Sums<1, kNarrow> sums;
    if (shape.ways == 4) {
      multiply_tile<4, kWidthStep, max_tokens_for(1)>(consumer, shape, sums);
    } else {
      multiply_tile<2, kWidthStep, kNarrow>(consumer, shape, sums);
    }
    finish_tile(params, consumer, slot, parity, sums);
  } else if (shape.tokens <= kNarrow) {
    Sums<2, kNarrow> sums;
    multiply_tile<1, kWidthStep, kNarrow>(consumer, shape, sums);
    finish_tile(params, consumer, slot, parity, sums);
  } else if constexpr (kWidest > kNarrow) {
    Sums<2, kWidest> sums;
    multiply_tile<1, kNarrow + kWidthStep, kWidest>(consumer, shape, sums);
    finish_tile(params, consumer, slot, parity, sums);
  }
}

// The consumers' role.
template <class Codec>
MOEFUSE_DEVICE void consume_tiles(const ExpertsParams& params, Consumer<Codec> consumer) {
  for (SlotCursor cursor; consumer.shared.has_tile(cursor); cursor.advance()) {
    auto& slot = consumer.shared.slots[cursor.index()];
    if (slot.tile.phase == Phase::kQuantize) {
      slot.row_data.wait(cursor.parity());
      slot.inputs_ready.wait(cursor.parity());
      quantize_tile(params, consumer.shared, slot);
    } else {
      compute_tile(params, consumer, slot, cursor.parity());
    }
    slot.finished.arrive_as_warp();
  }
}

// A thread block starts with an even share of the register file, and then deals it out by warpgroup.
template <class Codec>
struct Registers {
  static constexpr int kAtLaunch = Codec::kPaired ? 80 : 168;
  static constexpr int kConsumer = Codec::kPaired ? 96 : 224;
  static constexpr int kLoader = (3 * kAtLaunch) - (2 * kConsumer);
};

template <class Codec>
__global__ void __launch_bounds__(kKernelThreads, Codec::kPaired ? 2 : 1)
    experts_kernel(const __grid_constant__ ExpertsParams params) {
  extern __shared__ __align__(1024) std::byte shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<Codec>*>(shared_bytes);
  const int thread = static_cast<int>(threadIdx.x);
  shared.init_barriers(thread);
  __syncthreads();

  // A later kernel starts only once this one has seen the plan, so later banks need not wait and overlap with this one.
  if (params.follows_plan) {
    cudaGridDependencySynchronize();
  } else {
    __threadfence();  // drops what L1 holds of an earlier call's plan
  }
  if (params.shares_sms) cudaTriggerProgrammaticLaunchCompletion();

  const int warp = warp_uniform(thread / kWarpThreads);
  if (warp < kConsumerWarps) {
    grow_registers_to<Registers<Codec>::kConsumer>();
    consume_tiles<Codec>(params, {.shared = shared, .warpgroup = warp / 4, .stage = {}});
  } else {
    shrink_registers_to<Registers<Codec>::kLoader>();
    if (warp > kConsumerWarps + 1) {
      TokenLoader<Codec>(params, shared).run();
    } else if (warp == kConsumerWarps) {
      WeightLoader<Codec>(params, shared).run();
    } else if (elect_one()) {
      publish_tiles(params, shared);
      // The combine waits for the last bank alone, so each bank ends after the one before. One block is enough for
      // that, and the others make room.
      if (!params.follows_plan && blockIdx.x == 0) cudaGridDependencySynchronize();
    }
  }
}

}  // namespace moefuse::cuda
