// The two warps that wait for a tile's inputs and gather its token rows into the stages. No sorted copy of the input
// exists. Rows past the tile's last token are left as they are: a token's sums depend on its own row alone.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/experts/pipeline.cuh"
#include "cuda/experts/progress.cuh"
#include "formats/strided.hpp"

namespace moefuse::cuda {

template <class Codec>
class TokenLoader {
 public:
  MOEFUSE_DEVICE TokenLoader(const ExpertsParams& params, SharedMemory<Codec>& shared)
      : params_(params), shared_(shared) {}

  MOEFUSE_DEVICE void run() {
    ProgressWatcher progress;
    for (SlotCursor cursor; shared_.has_tile(cursor); cursor.advance()) {
      Slot& slot = shared_.slots[cursor.index()];
      const auto phase = static_cast<Phase>(warp_uniform(static_cast<int>(slot.tile.phase)));
      progress.wait_for_inputs(params_, shared_.schedule, phase, slot.tile.block);
      if (phase == Phase::kQuantize) {
        slot.inputs_ready.arrive();
      } else {
        load_factors(slot, params_.products[slot.tile.projection()].tokens);
        load_tile_of<1, Layout::kMaxWidth / kRowsAtOnce>(slot.tile, warp_uniform(slot.tile.tokens));
      }
    }
  }

 private:
  using Layout = StageLayout<Codec>;
  using Slot = typename SharedMemory<Codec>::Slot;

  // Four threads copy a row, two chunks of 16 bytes each. That way a thread's rows are few enough to keep a pointer to
  // each: a copy holds on to its address registers, and copies that share them run one at a time.
  static constexpr int kRowThreads = 4;
  static constexpr int kRowsAtOnce = kTokenLoaderThreads / kRowThreads;

  static MOEFUSE_DEVICE int thread() { return thread_index() % kTokenLoaderThreads; }

  static MOEFUSE_DEVICE int source_row(const Operand& operand, int row) {
    return operand.source_rows == nullptr ? row : __ldca(operand.source_rows + row);
  }

  // These warps take their issue slots from the consumers, which makes a loop for each number of rows worth its code.
  // Bisection finds it.
  template <int kFewest, int kMost>
  MOEFUSE_DEVICE void load_tile_of(const Tile& tile, int tokens) {
    constexpr int kMiddle = (kFewest + kMost) / 2;
    if constexpr (kFewest == kMost) {
      load_tile<kMost>(tile, tokens);
    } else if (tokens <= kRowsAtOnce * kMiddle) {
      load_tile_of<kFewest, kMiddle>(tile, tokens);
    } else {
      load_tile_of<kMiddle + 1, kMost>(tile, tokens);
    }
  }

  MOEFUSE_DEVICE void load_factors(Slot& slot, const Operand& operand) const {
    const int tokens = operand.source_factors != nullptr || operand.sorted_factors != nullptr ? slot.tile.tokens : 0;
#pragma unroll 1
    for (int token = thread(); token < tokens; token += kTokenLoaderThreads) {
      const int row = slot.tile.row + token;
      if (operand.source_factors != nullptr) {
        copy_async(shared_address(slot.source_factors + token), operand.source_factors + source_row(operand, row),
                   true);
      }
      if (operand.sorted_factors != nullptr) {
        copy_async(shared_address(slot.sorted_factors + token), operand.sorted_factors + row, true);
      }
    }
    slot.inputs_ready.arrive_after_copies();
  }

  template <int kRows>
  MOEFUSE_DEVICE void load_tile(const Tile& tile, int tokens) {
    const Product& product = params_.products[tile.projection()];
    const Operand& operand = product.tokens;
    const int token = thread() / kRowThreads;
    const int chunk = thread() % kRowThreads;
    const uint4* rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = source_row(operand, tile.row + std::min(token + (i * kRowsAtOnce), tokens - 1));
      rows[i] = reinterpret_cast<const uint4*>(operand.data) + chunk + (row * operand.stride);
    }
    const bool has_last_row = token + ((kRows - 1) * kRowsAtOnce) < tokens;
    int chunks_left = warp_uniform(operand.row_bytes / 16) - chunk;
    // Under the 128-byte swizzle, chunk c of row r lies at chunk c ^ (r % 8).
    const int own_offset = (token * kUnitTokenBytes) + (16 * (chunk ^ (token % 8)));

    const int stage_units = warp_uniform(tile.stage_units);
    const int units = warp_uniform((product.weights.units + tile.ways - 1) & -tile.ways);
    const bool scaled = Layout::kTokenScales && warp_uniform(operand.scales.data != nullptr) != 0;
#pragma unroll 1
    for (int first = 0; first < units; first += stage_units, stage_.advance()) {
      const int count = std::min(stage_units, units - first);
      const std::uint32_t stage = shared_address(shared_.stages[stage_.index()]);
      std::uint32_t to = stage + own_offset;
      shared_.empty[stage_.index()].wait(stage_.previous_lap());
#pragma unroll 1
      for (int unit = 0; unit < count; ++unit) {
        load_unit(rows, has_last_row, chunks_left, to);
        to += Layout::token_bytes(round_up(tokens, kWidthStep));
        chunks_left -= 2 * kRowThreads;
      }
      if (scaled) load_scales(tile, operand, first, count, stage + Layout::scales_offset(tile.width(), stage_units));
      shared_.full[stage_.index()].arrive_after_copies();
    }
  }

  // Moves the pointers on. Chunks past the end of K are filled with zeros.
  template <int kRows>
  static MOEFUSE_DEVICE void load_unit(const uint4* (&rows)[kRows], bool has_last_row, int chunks_left,
                                       std::uint32_t to) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const bool wanted = i + 1 < kRows || has_last_row;
      const int offset = i * kRowsAtOnce * kUnitTokenBytes;
      copy_async_if(wanted, to + offset, rows[i], chunks_left > 0);
      copy_async_if(wanted, (to ^ (16 * kRowThreads)) + offset, rows[i] + kRowThreads, chunks_left > kRowThreads);
    }
#pragma unroll
    for (const uint4*& row : rows) {
      row += 2 * kRowThreads;
      pin(row);
    }
  }

  MOEFUSE_DEVICE void load_scales(const Tile& tile, const Operand& operand, int first_unit, int units,
                                  std::uint32_t to) const {
    const Strided& scales = operand.scales;
#pragma unroll 1
    for (int token = thread(); token < tile.tokens; token += kTokenLoaderThreads) {
      const float* from = static_cast<const float*>(scales.data) +
                          formats::offset_of(scales, tile.expert, source_row(operand, tile.row + token), first_unit);
#pragma unroll 1
      for (int unit = 0; unit < units; ++unit, from += scales.col_stride) {
        copy_async(to + (unit * Layout::scale_bytes(tile.width())) + (4 * Layout::scale_position(token)), from,
                   (first_unit + unit) * kUnitTokenBytes < operand.row_bytes);
      }
    }
  }

  const ExpertsParams& params_;
  SharedMemory<Codec>& shared_;
  typename SharedMemory<Codec>::StageCursor stage_;
};

}  // namespace moefuse::cuda
