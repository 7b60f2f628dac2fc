// How one multiprocessor's finished tiles release another's: a counter per block, written with release and read with
// acquire semantics.
#pragma once

#include <cuda/atomic>

#include "cuda/experts/pipeline.cuh"

namespace moefuse::cuda {

MOEFUSE_DEVICE auto progress_of(const ExpertsParams& params, const Tile& tile) {
  return ::cuda::atomic_ref<int, ::cuda::thread_scope_device>(params.blocks[tile.block].progress);
}

MOEFUSE_DEVICE void wait_for_earlier_phases(const ExpertsParams& params, const Schedule& schedule, const Tile& tile) {
  if (tile.phase == Phase::kGateUp || !tile.starts_item) return;
  const int needed = schedule.progress_before(tile.phase, params.products[kGateUp].weights.strips);
  while (progress_of(params, tile).load(::cuda::memory_order_acquire) < needed) {
  }
}

// The publisher's role. A release waits until the consumers' stores have reached L2, which is why they leave it to a
// thread of its own. It waits for nothing but the tile in hand, so a claimed tile is always published.
template <class Codec>
MOEFUSE_DEVICE void publish_tiles(const ExpertsParams& params, SharedMemory<Codec>& shared) {
  for (SlotCursor cursor; shared.has_tile(cursor); cursor.advance()) {
    auto& slot = shared.slots[cursor.index()];
    slot.finished.wait(cursor.parity());
    const Tile& tile = slot.tile;
    if (tile.phase != Phase::kDown) {
      progress_of(params, tile).fetch_add(tile.phase == Phase::kGateUp ? tile.strips : 1, ::cuda::memory_order_release);
    }
    slot.free.arrive();
  }
}

}  // namespace moefuse::cuda
