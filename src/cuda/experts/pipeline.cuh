// The experts kernel's shared memory: a ring of stages that hold weights and tokens, and a ring of slots that describe
// tiles. The roles walk them in the same order, each with cursors of its own.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/experts/params.hpp"
#include "cuda/experts/ptx.cuh"

namespace moefuse::cuda {

// Warps 0 to 7 multiply. The third warpgroup serves them: one warp loads weights, one publishes finished tiles and
// two load tokens.
inline constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
inline constexpr int kConsumerWarps = kConsumerThreads / kWarpThreads;
inline constexpr int kTokenLoaderThreads = 2 * kWarpThreads;
inline constexpr int kKernelThreads = kConsumerThreads + kWarpgroupThreads;
inline constexpr int kConsumerBarrier = 1;  // for sync_threads

// Four wgmma slots (two warpgroups, two each) share a tile. With fewer than four strips they take turns along K.
struct Tile {
  Phase phase;
  int block;
  int expert;
  int row;
  int tokens;
  int first_strip;  // for a quantize tile, its share of the block
  int strips;       // that exist: fewer than the tile's at a matrix's edge
  int ways;         // wgmma slots per strip: 1, 2 or 4
  int stage_units;  // per strip; a multiple of `ways`

  [[nodiscard]] MOEFUSE_DEVICE Projection projection() const { return phase == Phase::kGateUp ? kGateUp : kDown; }
  [[nodiscard]] MOEFUSE_DEVICE int width() const { return round_up(tokens, kWidthStep); }
};

// The same kernel at half the size and for narrow tiles only, so that two thread blocks share a multiprocessor. Few
// tokens leave a codec that decodes bound by latency, and each block runs in the other's gaps.
template <class Codec>
struct Paired : Codec {
  static constexpr bool kPaired = true;
};

// A stage holds [unit][token] rows of 128 bytes, then for FP8 [unit][token] scales, then [strip][unit] weights.
template <class Codec>
struct StageLayout {
  static constexpr bool kTokenScales = Codec::kOperand == DType::kE4M3;
  // Summing each unit apart takes a third set of accumulators.
  static constexpr bool kSumsUnitsApart = kTokenScales || Codec::kUnitScales;
  static constexpr int kMaxWidth = Codec::kPaired ? max_tokens_for(2) : kSumsUnitsApart ? 128 : 160;

  static MOEFUSE_HD constexpr int token_bytes(int width) { return width * kUnitTokenBytes; }
  static MOEFUSE_HD constexpr int scale_bytes(int width) { return kTokenScales ? round_up(width, 16) * 4 : 0; }
  // Of one unit for each wgmma slot.
  static MOEFUSE_HD constexpr int step_bytes(int width, int ways) {
    return (ways * (token_bytes(width) + scale_bytes(width))) + (kTileStrips * Codec::kUnitBytes);
  }

  static constexpr int kRingBytes = (Codec::kPaired ? 96 : 208) << 10;
  static constexpr int kStages = std::min(Codec::kPaired ? 3 : 6, kRingBytes / step_bytes(kMaxWidth, 1));
  static constexpr int kBytes = kRingBytes / kStages / 1024 * 1024;
  static_assert(kStages >= 3 && step_bytes(kMaxWidth, 1) <= kBytes);
  static_assert(step_bytes(max_tokens_for(1), 4) <= kBytes && step_bytes(max_tokens_for(2), 2) <= kBytes);

  // Per strip.
  static MOEFUSE_HD constexpr int stage_units(int width, int ways) { return ways * (kBytes / step_bytes(width, ways)); }
  static MOEFUSE_HD constexpr int scales_offset(int width, int stage_units) { return stage_units * token_bytes(width); }
  static MOEFUSE_HD constexpr int weights_offset(int width, int stage_units) {
    return stage_units * (token_bytes(width) + scale_bytes(width));
  }
  // Tokens 8 j + 2 q and the next belong to the threads with t % 4 == q, which read two values of j at once.
  static MOEFUSE_DEVICE int scale_position(int token) { return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2; }
};

// A tile, and all that its epilogue needs.
template <int kMaxTokens>
struct TileSlot {
  alignas(16) ExpertHeader header;
  alignas(16) float row_scales[kTileStrips * kStripRows];
  alignas(16) float row_biases[kTileStrips * kStripRows];
  alignas(16) float source_factors[kMaxTokens];
  alignas(16) float sorted_factors[kMaxTokens];
  Tile tile;
  Barrier described;     // weight loader -> all: `tile` is written
  Barrier row_data;      // bulk copies -> consumers: the header and the rows' scales and biases have landed
  Barrier inputs_ready;  // token loaders -> consumers: the earlier phase is done, and the factors have landed
  Barrier finished;      // consumers -> publisher
  Barrier free;          // publisher -> weight loader
};

// A position in a ring, and the parity of its barriers on this lap, in one register.
template <int kSize>
class RingCursor {
 public:
  [[nodiscard]] MOEFUSE_DEVICE int index() const { return state_ >> 1; }
  [[nodiscard]] MOEFUSE_DEVICE std::uint32_t parity() const { return state_ & 1; }
  // A fresh barrier passes a wait for the lap before the first, so a ring starts out empty.
  [[nodiscard]] MOEFUSE_DEVICE std::uint32_t previous_lap() const { return parity() ^ 1; }

  MOEFUSE_DEVICE void advance() { state_ = state_ >= 2 * (kSize - 1) ? previous_lap() : state_ + 2; }

 private:
  int state_ = 0;
};

inline constexpr int kSlots = 4;
using SlotCursor = RingCursor<kSlots>;

template <class Codec>
struct SharedMemory {
  using Layout = StageLayout<Codec>;
  using Slot = TileSlot<Layout::kMaxWidth>;
  using StageCursor = RingCursor<Layout::kStages>;

  std::byte stages[Layout::kStages][Layout::kBytes];  // first, since the swizzle needs multiples of 1024
  Slot slots[kSlots];
  float partial_sums[max_tokens_for(1) / 2][kWarpgroupThreads];  // the second warpgroup's, in a one-strip tile
  float row_maxima[kConsumerWarps];                              // a quantize tile's scratch
  Schedule schedule;
  Barrier full[Layout::kStages];   // loaders -> consumers
  Barrier empty[Layout::kStages];  // consumers -> loaders

  MOEFUSE_DEVICE void init_barriers(int thread) {
    if (thread < Layout::kStages) {
      full[thread].init(1 + kTokenLoaderThreads);
      empty[thread].init(kConsumerWarps);
    }
    if (thread < kSlots) {
      Slot& slot = slots[thread];
      slot.described.init(1);
      slot.row_data.init(1);
      slot.inputs_ready.init(kTokenLoaderThreads);
      slot.finished.init(kConsumerWarps);
      slot.free.init(1);
    }
    ptx::fence_proxy_async(ptx::space_shared);  // bulk copies signal these barriers
  }

  // Waits for the tile at `cursor`. False when the queue is empty.
  MOEFUSE_DEVICE bool has_tile(SlotCursor cursor) {
    slots[cursor.index()].described.wait(cursor.parity());
    return slots[cursor.index()].tile.phase != Phase::kEnd;
  }
};

}  // namespace moefuse::cuda
