// How one multiprocessor's finished tiles release another's: a counter per block, written with release and read with
// acquire semantics.
#pragma once

#include <algorithm>
#include <cuda/atomic>

#include "cuda/experts/pipeline.cuh"

namespace moefuse::cuda {

MOEFUSE_DEVICE auto progress_of(const ExpertsParams& params, int block) {
  return ::cuda::atomic_ref<int, ::cuda::thread_scope_device>(params.blocks[block].progress);
}

// A warp's view of the progress. Each look is a round trip to L2, so it takes in the next few blocks as well: short
// tiles then seldom need one.
class ProgressWatcher {
 public:
  MOEFUSE_DEVICE void wait_for_inputs(const ExpertsParams& params, const Schedule& schedule, Phase phase, int block) {
    if (phase == Phase::kGateUp) return;
    const int needed = schedule.progress_before(phase, params.products[kGateUp].weights.strips);
    while (__any_sync(kAllLanes, block_ == block && progress_ >= needed) == 0) {
      block_ = std::min(block + (lane_index() % kWatched), schedule.blocks() - 1);
      progress_ = progress_of(params, block_).load(::cuda::memory_order_acquire);
    }
    __syncwarp();  // passes one lane's acquire on to the others
  }

 private:
  static constexpr int kWatched = 8;
  int block_ = -1;
  int progress_ = 0;
};

// The publisher's role. A release waits until the consumers' stores have reached L2, which is why they leave it to a
// thread of its own. It waits for nothing but the tile in hand, so a claimed tile is always published.
template <class Codec>
MOEFUSE_DEVICE void publish_tiles(const ExpertsParams& params, SharedMemory<Codec>& shared) {
  for (SlotCursor cursor; shared.has_tile(cursor); cursor.advance()) {
    auto& slot = shared.slots[cursor.index()];
    slot.finished.wait(cursor.parity());
    const Tile& tile = slot.tile;
    if (tile.phase != Phase::kDown) {
      progress_of(params, tile.block)
          .fetch_add(tile.phase == Phase::kGateUp ? tile.strips : 1, ::cuda::memory_order_release);
    }
    slot.free.arrive();
  }
}

}  // namespace moefuse::cuda
