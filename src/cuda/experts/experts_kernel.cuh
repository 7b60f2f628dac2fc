// The persistent kernel that runs one bank: a thread block per multiprocessor, split into roles by warp.
#pragma once

#include "cuda/experts/epilogue.cuh"
#include "cuda/experts/main_loop.cuh"
#include "cuda/experts/progress.cuh"
#include "cuda/experts/quantize_rows.cuh"
#include "cuda/experts/token_loader.cuh"
#include "cuda/experts/weight_loader.cuh"

#ifndef CREGS
#define CREGS 224
#endif
namespace moefuse::cuda {

template <class Codec, class Slot>
MOEFUSE_DEVICE void quantize_tile(const ExpertsParams& params, const Schedule& schedule, const Slot& slot) {
  if constexpr (Codec::kRounded != Precision::kBF16) {
    TokenRange rows = split_tokens(slot.tile.tokens, schedule.quantize_items(), slot.tile.first_strip);
    rows.first += slot.tile.row;
    const Team team{.thread = static_cast<int>(threadIdx.x), .threads = kConsumerThreads, .barrier = kConsumerBarrier};
    constexpr int kInFlight = Codec::kRounded == Precision::kFP8 ? 8 : 2;
    quantize_rows<Codec::kRounded, kInFlight>(params.intermediate, rows, slot.header.down_input_scale, team);
  }
}

template <class Sums, int kNarrowest, class Codec, class Slot>
MOEFUSE_DEVICE void compute_tile(const ExpertsParams& params, Consumer<Codec>& consumer, const Slot& slot,
                                 const TileShape& shape) {
  Sums sums;
  multiply_tile<kNarrowest, Sums::kCapacity>(consumer, shape, sums);
  TRACE(consumer.tr(3, consumer.waited); consumer.waited = 0;)
  Epilogue<Codec, Sums>(params, consumer, slot, sums).run();
}

template <class Codec>
MOEFUSE_DEVICE void consume_tiles(const ExpertsParams& params, Consumer<Codec> consumer) {
  for (SlotCursor cursor; consumer.shared.has_tile(cursor); cursor.advance()) {
    auto& slot = consumer.shared.slots[cursor.index()];
    const Tile& tile = slot.tile;
    slot.row_data.wait(cursor.parity());
    slot.inputs_ready.wait(cursor.parity());
    TRACE(consumer.tr(2, int(tile.phase) | tile.ways << 4 | tile.tokens << 8);)
    if (tile.phase == Phase::kQuantize) {
      quantize_tile<Codec>(params, consumer.shared.schedule, slot);
    } else {
      const TileShape shape{
          .tokens = warp_uniform(tile.tokens),
          .units = warp_uniform(params.products[tile.projection()].weights.units),
          .ways = warp_uniform(tile.ways),
          .stage_units = warp_uniform(tile.stage_units),
          .exact = Codec::kMaxFoldedDrop > 0 && warp_uniform(slot.header.unfoldable[tile.projection()]) != 0};
      constexpr int kNarrow = max_tokens_for(2);
      if (shape.ways > 1) {
        compute_tile<Sums<1, kNarrow>, kWidthStep>(params, consumer, slot, shape);
      } else if (shape.tokens <= kNarrow) {
        compute_tile<Sums<2, kNarrow>, kWidthStep>(params, consumer, slot, shape);
      } else {
        compute_tile<Sums<2, StageLayout<Codec>::kMaxWidth>, kNarrow + kWidthStep>(params, consumer, slot, shape);
      }
    }
    slot.finished.arrive_as_warp();
    TRACE(consumer.tr(4);)
  }
}

template <class Codec>
__global__ void __launch_bounds__(kKernelThreads, 1) experts_kernel(const __grid_constant__ ExpertsParams params) {
  extern __shared__ __align__(1024) std::byte shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<Codec>*>(shared_bytes);
  const int thread = static_cast<int>(threadIdx.x);
  shared.init_barriers(thread);
  __syncthreads();

  // A later kernel starts only once this one has seen the plan, so later banks need not wait and overlap with this one.
  TRACE(Tracer tr(params.tune.trace, blockIdx.x, 3, thread == 0); tr(0);)
  if (params.follows_plan) cudaGridDependencySynchronize();
  TRACE(tr(1);)
  if (params.shares_sms) cudaTriggerProgrammaticLaunchCompletion();

  const int warp = warp_uniform(thread / kWarpThreads);
  if (warp < kConsumerWarps) {
    grow_registers_to<CREGS>();
    consume_tiles<Codec>(params, {.shared = shared, .warpgroup = warp / 4, .thread = thread % kWarpgroupThreads, .stage = {}, .fence = params.tune.v[6] TRACE(, .tr = Tracer(params.tune.trace, blockIdx.x, warp / 4, thread % 128 == 0))});
  } else {
    shrink_registers_to<504 - 2 * CREGS>();
    if (warp > kConsumerWarps + 1) {
      TokenLoader<Codec>(params, shared, thread % kTokenLoaderThreads).run();
    } else if (warp == kConsumerWarps) {
      if (elect_one()) WeightLoader<Codec>(params, shared).run();
    } else if (elect_one()) {
      publish_tiles(params, shared);
      // The combine waits for the last bank alone, so each bank ends after the one before. One block is enough for
      // that, and the others make room.
      if (!params.follows_plan && blockIdx.x == 0) cudaGridDependencySynchronize();
    }
  }
}

}  // namespace moefuse::cuda
