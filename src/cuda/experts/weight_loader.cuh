// The thread that claims work, describes it to the other roles as tiles, and streams the tiles' weights. Weights depend
// on nothing, so it runs ahead while the token loaders wait for an earlier phase.
#pragma once

#include <algorithm>

#include "cuda/experts/pipeline.cuh"

namespace moefuse::cuda {

template <class Codec>
class WeightLoader {
 public:
  MOEFUSE_DEVICE WeightLoader(const ExpertsParams& params, SharedMemory<Codec>& shared)
      : params_(params), shared_(shared) TRACE(, tr(params.tune.trace, blockIdx.x, 2, true)) {}

  MOEFUSE_DEVICE void run() {
    claim();
    shared_.schedule = params_.queue->schedule;
    policy_ = cache_policy(!shared_.schedule.weights_reused() && !params_.tune.v[5]);
    while (ticket_ < shared_.schedule.items()) load_item(shared_.schedule.item(ticket_));
    describe({.phase = Phase::kEnd});
  }

 private:
  using Layout = StageLayout<Codec>;
  using Slot = typename SharedMemory<Codec>::Slot;

  // The next ticket is drawn this many stages before it is needed: early enough to hide the round trip, and late
  // enough that no work waits here while another multiprocessor is idle.
  static constexpr int kClaimAhead = 2;

  // atomicAdd would be compiled to a warp-wide sum that waits for its result at once.
  MOEFUSE_DEVICE void claim() { ticket_ = static_cast<int>(atomicInc(&params_.queue->next_ticket, ~0U)); }

  [[nodiscard]] MOEFUSE_DEVICE const MatrixLayout& matrix_of(const Tile& tile) const {
    return params_.products[tile.projection()].weights;
  }
  [[nodiscard]] MOEFUSE_DEVICE const std::byte* expert_of(const Tile& tile) const {
    return params_.packed + (tile.expert * params_.packed_stride);
  }

  MOEFUSE_DEVICE void load_item(const Item& item) {
    TRACE(tr(6, item.block);)
    const auto block = std::bit_cast<Block>(__ldcg(reinterpret_cast<const int4*>(params_.blocks + item.block)));
    Tile tile{.phase = item.phase,
               .starts_item = true,
               .block = item.block,
               .expert = block.expert,
               .row = block.row,
               .tokens = block.tokens,
               .first_strip = item.index};
    if (item.phase == Phase::kQuantize) {
      load_row_data(tile, describe(tile));
      return claim();
    }

    const StripRange range = strips_of(item, matrix_of(tile).strips, tile.tokens, block.expert_tokens);
    if (range.count == 0) return claim();
    tile.first_strip = range.first;
    tile.ways = range.tile_strips == kTileStrips ? 1 : range.tile_strips == 2 ? 2 : 4;
    tile.stage_units = tile.ways * (Layout::kBytes / Layout::step_bytes(tile.width(), tile.ways));

    for (int left = range.count; left > 0; left -= kTileStrips, tile.first_strip += kTileStrips) {
      tile.strips = std::min(int{kTileStrips}, left);
      load_row_data(tile, describe(tile));
      load_tile(tile, left <= kTileStrips);
      tile.starts_item = false;
    }
  }

  MOEFUSE_DEVICE Slot& describe(const Tile& tile) {
    Slot& slot = shared_.slots[slot_.index()];
    slot.free.wait(slot_.previous_lap());
    slot_.advance();
    slot.tile = tile;
    slot.described.arrive();
    TRACE(tr(5, int(tile.phase));)
    return slot;
  }

  MOEFUSE_DEVICE void load_row_data(const Tile& tile, Slot& slot) const {
    const MatrixLayout& matrix = matrix_of(tile);
    const std::byte* expert = expert_of(tile);
    constexpr int kStripBytes = kStripRows * sizeof(float);
    const int bytes = tile.strips * kStripBytes;
    const bool biased = matrix.biases_offset != 0;
    slot.row_data.arrive_expecting(sizeof(ExpertHeader) + (biased ? 2 * bytes : bytes));
    copy_bulk(&slot.header, expert, sizeof(ExpertHeader), slot.row_data, policy_);
    if (bytes == 0) return;
    const std::byte* rows = expert + (tile.first_strip * kStripBytes);
    copy_bulk(slot.row_scales, rows + matrix.scales_offset, bytes, slot.row_data, policy_);
    if (biased) copy_bulk(slot.row_biases, rows + matrix.biases_offset, bytes, slot.row_data, policy_);
  }

  MOEFUSE_DEVICE void load_tile(const Tile& tile, bool ends_item) {
    const MatrixLayout& matrix = matrix_of(tile);
    const int strip_bytes = matrix.units * Codec::kUnitBytes;
    const int stage_bytes = tile.stage_units * Codec::kUnitBytes;
    const int weights_offset = Layout::weights_offset(tile.width(), tile.stage_units);
    const std::byte* weights = expert_of(tile) + matrix.units_offset + (std::int64_t{tile.first_strip} * strip_bytes);
    bool claimed = !ends_item;

    for (int done = 0; done < strip_bytes; done += stage_bytes, stage_.advance()) {
      const int bytes = std::min(stage_bytes, strip_bytes - done);
      // Slots that run past the end of K multiply zero tokens. They get the strip's first units again, since stale
      // bytes could decode to NaN.
      const int filler = done + bytes < strip_bytes ? 0 : (-matrix.units & (tile.ways - 1)) * Codec::kUnitBytes;
      Barrier& full = shared_.full[stage_.index()];
      shared_.empty[stage_.index()].wait(stage_.previous_lap());
      full.arrive_expecting(tile.strips * (bytes + filler));
#pragma unroll 1
      for (int strip = 0; strip < tile.strips; ++strip) {
        std::byte* to = shared_.stages[stage_.index()] + weights_offset + (strip * stage_bytes);
        const std::byte* from = weights + (strip * strip_bytes);
        copy_bulk(to, from + done, bytes, full, policy_);
        if (filler > 0) copy_bulk(to + bytes, from, filler, full, policy_);
      }
      if (!claimed && done + ((kClaimAhead + 1) * stage_bytes) >= strip_bytes) {
        claim();
        claimed = true;
      }
    }
  }

  const ExpertsParams& params_;
  SharedMemory<Codec>& shared_;
  typename SharedMemory<Codec>::StageCursor stage_;
  SlotCursor slot_;
  int ticket_ = 0;
  TRACE(Tracer tr;)
  std::uint64_t policy_ = 0;
};

}  // namespace moefuse::cuda
