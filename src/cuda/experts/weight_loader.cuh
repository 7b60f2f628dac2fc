// The warp that claims work, describes it to the other roles as tiles, and streams the tiles' weights. Weights depend
// on nothing, so it runs ahead while the token loaders wait for an earlier phase. All lanes run all of it, which keeps
// its state in uniform registers; one lane issues.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "cuda/experts/pipeline.cuh"

namespace moefuse::cuda {

template <class Codec>
class WeightLoader {
 public:
  MOEFUSE_DEVICE WeightLoader(const ExpertsParams& params, SharedMemory<Codec>& shared)
      : params_(params), shared_(shared) {}

  MOEFUSE_DEVICE void run() {
    claim();
    const Schedule schedule = params_.queue->schedule;
    if (elect_one()) shared_.schedule = schedule;
    __syncwarp();
    read_once_ = warp_uniform(!schedule.weights_reused()) != 0;
    for (int ticket = 0; (ticket = __reduce_max_sync(kAllLanes, ticket_)) < shared_.schedule.items();) {
      load_item(shared_.schedule.item(ticket));
    }
    describe({.phase = Phase::kEnd});
  }

 private:
  using Layout = StageLayout<Codec>;
  using Slot = typename SharedMemory<Codec>::Slot;

  // The next ticket is drawn this many stages before it is needed: early enough to hide the round trip, and late
  // enough that no work waits here while another multiprocessor is idle.
  static constexpr int kClaimAhead = 2;

  // atomicAdd would be compiled to a warp-wide sum that waits for its result at once.
  MOEFUSE_DEVICE void claim() {
    if (elect_one()) ticket_ = static_cast<int>(atomicInc(&params_.queue->next_ticket, ~0U));
  }

  [[nodiscard]] MOEFUSE_DEVICE const MatrixLayout& matrix_of(const Tile& tile) const {
    return params_.products[tile.projection()].weights;
  }
  [[nodiscard]] MOEFUSE_DEVICE const std::byte* expert_of(const Tile& tile) const {
    return params_.packed + (tile.expert * params_.packed_stride);
  }

  MOEFUSE_DEVICE void load_item(const Item& item) {
    const auto block = std::bit_cast<Block>(__ldca(reinterpret_cast<const int4*>(params_.blocks + item.block)));
    Tile tile{.phase = item.phase,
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
    tile.stage_units = Layout::stage_units(tile.width(), tile.ways);

    for (int left = range.count; left > 0; left -= kTileStrips, tile.first_strip += kTileStrips) {
      tile.strips = std::min(int{kTileStrips}, left);
      load_row_data(tile, describe(tile));
      load_tile(tile, left <= kTileStrips);
    }
  }

  MOEFUSE_DEVICE Slot& describe(const Tile& tile) {
    Slot& slot = shared_.slots[slot_.index()];
    slot.free.wait(slot_.previous_lap());
    slot_.advance();
    if (elect_one()) {
      slot.tile = tile;
      slot.described.arrive();
    }
    return slot;
  }

  MOEFUSE_DEVICE void load_row_data(const Tile& tile, Slot& slot) const {
    const MatrixLayout& matrix = matrix_of(tile);
    const std::byte* expert = expert_of(tile);
    constexpr int kStripBytes = kStripRows * sizeof(float);
    const int bytes = tile.strips * kStripBytes;
    const bool biased = matrix.biases_offset != 0;
    const std::uint64_t policy = cache_policy(read_once_);
    if (!elect_one()) return;
    slot.row_data.arrive_expecting(sizeof(ExpertHeader) + (biased ? 2 * bytes : bytes));
    copy_bulk(&slot.header, expert, sizeof(ExpertHeader), slot.row_data, policy);
    if (bytes == 0) return;
    const std::byte* rows = expert + (tile.first_strip * kStripBytes);
    copy_bulk(slot.row_scales, rows + matrix.scales_offset, bytes, slot.row_data, policy);
    if (biased) copy_bulk(slot.row_biases, rows + matrix.biases_offset, bytes, slot.row_data, policy);
  }

  // If every multiprocessor asked for its whole ring at once, the first stages would arrive with the last, microseconds
  // late. So on its first lap the ring keeps two stages in flight, which is enough to draw the full bandwidth.
  MOEFUSE_DEVICE void ramp_up() {
    constexpr int kInFlight = 2;
    if (stage_.index() >= kInFlight) shared_.full[stage_.index() - kInFlight].wait(0);
    ramping_ = stage_.index() + 1 < Layout::kStages;
  }

  MOEFUSE_DEVICE void load_tile(const Tile& tile, bool ends_item) {
    const MatrixLayout& matrix = matrix_of(tile);
    const int strips = warp_uniform(tile.strips);
    const int strip_bytes = warp_uniform(matrix.units * Codec::kUnitBytes);
    const int stage_bytes = warp_uniform(tile.stage_units * Codec::kUnitBytes);
    const int weights_offset = warp_uniform(Layout::weights_offset(tile.width(), tile.stage_units));
    const std::byte* weights =
        params_.packed + warp_uniform((tile.expert * params_.packed_stride) + matrix.units_offset +
                                      (std::int64_t{tile.first_strip} * strip_bytes));
    // The wgmma slots that run past the end of K multiply zero tokens. They get the strip's first units again, since
    // stale bytes could decode to NaN.
    const int filler = warp_uniform((-matrix.units & (tile.ways - 1)) * Codec::kUnitBytes);
    // The next ticket is drawn with the stage that holds this byte of the strip.
    const int claim_after = warp_uniform(ends_item ? std::max(0, strip_bytes - (kClaimAhead * stage_bytes) - 1) : -1);
    const std::uint64_t policy = cache_policy(read_once_);
    if (warp_uniform(tile.phase != Phase::kGateUp) != 0) ramping_ = false;  // its stages may wait for others

#pragma unroll 1
    for (int done = 0; done < strip_bytes; done += stage_bytes, stage_.advance()) {
      const int bytes = std::min(stage_bytes, strip_bytes - done);
      const int extra = done + bytes == strip_bytes ? filler : 0;
      std::byte* to = shared_.stages[stage_.index()] + weights_offset;
      Barrier& full = shared_.full[stage_.index()];
      const auto copy_strips = [&](int to_offset, int from_offset, int size) {
#pragma unroll
        for (int strip = 0; strip < kTileStrips && (strip == 0 || strip < strips); ++strip) {
          copy_bulk(to + to_offset + (strip * stage_bytes), weights + from_offset + (strip * strip_bytes), size, full,
                    policy);
        }
      };
      shared_.empty[stage_.index()].wait(stage_.previous_lap());
      if (ramping_) ramp_up();
      if (elect_one()) {
        full.arrive_expecting(strips * (bytes + extra));
        copy_strips(0, done, bytes);
        if (extra > 0) copy_strips(bytes, 0, extra);
      }
      if (done <= claim_after && claim_after < done + stage_bytes) claim();
    }
  }

  const ExpertsParams& params_;
  SharedMemory<Codec>& shared_;
  typename SharedMemory<Codec>::StageCursor stage_;
  SlotCursor slot_;
  int ticket_ = 0;  // the newest is the highest, in the lane that drew it
  bool read_once_ = false;
  bool ramping_ = true;
};

}  // namespace moefuse::cuda
