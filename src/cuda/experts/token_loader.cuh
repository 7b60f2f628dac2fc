// The two warps that wait for a tile's inputs and gather its token rows into the stages. No sorted copy of the input
// exists. Rows past the tile's last token are left as they are: a token's sums depend on its own row alone.
#pragma once

#include <algorithm>

#include "cuda/experts/pipeline.cuh"
#include "cuda/experts/progress.cuh"

namespace moefuse::cuda {

MOEFUSE_DEVICE const std::byte* strided_address(const std::byte* base, std::uint32_t index, std::uint32_t stride) {
  return base + (std::uint64_t{index} * stride);
}

MOEFUSE_DEVICE bool has_token_factors(const Operand& tokens) {
  return tokens.source_factors != nullptr || tokens.sorted_factors != nullptr;
}

template <class Codec>
class TokenLoader {
 public:
  MOEFUSE_DEVICE TokenLoader(const ExpertsParams& params, SharedMemory<Codec>& shared, int thread)
      : params_(params), shared_(shared), thread_(thread) {}

  MOEFUSE_DEVICE void run() {
    for (SlotCursor cursor; shared_.has_tile(cursor); cursor.advance()) {
      Slot& slot = shared_.slots[cursor.index()];
      const Operand& operand = params_.products[slot.tile.projection()].tokens;
      const bool multiplies = slot.tile.phase != Phase::kQuantize;
      wait_for_earlier_phases(params_, shared_.schedule, slot.tile);
      if (multiplies) write_token_tables(slot, operand);
      slot.inputs_ready.arrive_as_warp();
      if (!multiplies) continue;
      slot.inputs_ready.wait(cursor.parity());  // each warp reads entries that the other wrote
      load_tile(slot, operand);
    }
  }

 private:
  using Layout = StageLayout<Codec>;
  using Slot = typename SharedMemory<Codec>::Slot;

  // A thread copies every eighth token. This order lets it read four of their rows' indices at once.
  static MOEFUSE_DEVICE int table_position(int token) { return (token & ~31) | (token & 7) << 2 | (token >> 3 & 3); }
  static_assert(Layout::kMaxWidth % 32 == 0);

  MOEFUSE_DEVICE void write_token_tables(Slot& slot, const Operand& operand) const {
    constexpr int kPerThread = ceil_div(Layout::kMaxWidth, kTokenLoaderThreads);
    int sources[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int row = slot.tile.row + std::min(thread_ + (i * kTokenLoaderThreads), slot.tile.tokens - 1);
      sources[i] = operand.source_rows == nullptr ? row : __ldcg(operand.source_rows + row);
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int token = thread_ + (i * kTokenLoaderThreads);
      if (token >= slot.tile.tokens) break;
      slot.source_rows[table_position(token)] = sources[i];
      if (!has_token_factors(operand)) continue;
      float factor = operand.source_factors == nullptr ? 1.0F : __ldcg(operand.source_factors + sources[i]);
      if (operand.sorted_factors != nullptr) factor *= __ldcg(operand.sorted_factors + slot.tile.row + token);
      slot.token_factors[token] = factor;
    }
  }

  // A stage's share of a tile.
  struct Part {
    int tokens;
    int width;
    int first_unit;
    int units;
    std::uint32_t stride;  // the operand's, held in registers: ptxas would read them again before each copy
    int row_bytes;
  };

  MOEFUSE_DEVICE void load_tile(const Slot& slot, const Operand& operand) {
    const int stage_units = warp_uniform(slot.tile.stage_units);
    const int ways = warp_uniform(slot.tile.ways);
    const int units = (params_.products[slot.tile.projection()].weights.units + ways - 1) & -ways;
    Part part{.tokens = warp_uniform(slot.tile.tokens), .width = warp_uniform(slot.tile.width()), .first_unit = 0,
              .stride = static_cast<std::uint32_t>(warp_uniform(static_cast<int>(operand.stride))),
              .row_bytes = warp_uniform(operand.row_bytes)};
    for (; part.first_unit < units; part.first_unit += stage_units, stage_.advance()) {
      part.units = std::min(stage_units, units - part.first_unit);
      const std::uint32_t stage = shared_address(shared_.stages[stage_.index()]);
      shared_.empty[stage_.index()].wait(stage_.previous_lap());
      // Eight threads copy a row. Under the 128-byte swizzle, chunk c of row r lies at chunk c ^ (r % 8).
      const std::uint32_t rows = stage + (first_token() * kUnitTokenBytes) + (16 * ((thread_ % 8) ^ first_token()));
      if (part.tokens <= 32) {
        load_few_rows(slot, operand, part, rows);
      } else {
        load_many_rows(slot, operand, part, rows);
      }
      if constexpr (Layout::kTokenScales) {
        load_scales(slot, operand, part, stage + Layout::scales_offset(part.width, stage_units));
      }
      shared_.full[stage_.index()].arrive_after_copies();
    }
  }

  [[nodiscard]] MOEFUSE_DEVICE int first_token() const { return thread_ / 8; }
  [[nodiscard]] MOEFUSE_DEVICE int first_byte(int unit) const { return (unit * kUnitTokenBytes) + (16 * (thread_ % 8)); }

  // Many units of each token: a row's address is found once.
  MOEFUSE_DEVICE void load_few_rows(const Slot& slot, const Operand& operand, const Part& part, std::uint32_t to) const {
    const int begin = first_byte(part.first_unit);
    const int end = first_byte(part.first_unit + part.units);
#pragma unroll 1
    for (int token = first_token(); token < part.tokens; token += 8, to += 8 * kUnitTokenBytes) {
      const std::byte* row = strided_address(operand.data, slot.source_rows[table_position(token)], part.stride);
      std::uint32_t unit = to;
#pragma unroll 1
      for (int byte = begin; byte < end; byte += kUnitTokenBytes, unit += Layout::token_bytes(part.width)) {
        copy_async<16>(unit, row + byte, byte < part.row_bytes);
      }
    }
  }

  // Many tokens of each unit: four copies follow each read of the table.
  MOEFUSE_DEVICE void load_many_rows(const Slot& slot, const Operand& operand, const Part& part, std::uint32_t to) const {
    const auto* table = reinterpret_cast<const uint4*>(slot.source_rows) + first_token();
    const int live = part.tokens - first_token();
#pragma unroll 1
    for (int unit = 0; unit < part.units; ++unit, to += Layout::token_bytes(part.width)) {
      const int byte = first_byte(part.first_unit + unit);
      const std::byte* from = operand.data + byte;
      uint4 sources = table[0];
#pragma unroll
      for (int group = 0; group < Layout::kMaxWidth; group += 32) {
        if (group >= part.tokens) break;
        const std::uint32_t rows[] = {sources.x, sources.y, sources.z, sources.w};
        if (group + 32 < Layout::kMaxWidth) sources = table[(group + 32) / 4];
#pragma unroll
        for (int offset = group; offset < group + 32; offset += 8) {
          const std::byte* row = strided_address(from, rows[offset / 8 % 4], part.stride);
          if (offset < live) copy_async<16>(to + (offset * kUnitTokenBytes), row, byte < part.row_bytes);
        }
      }
    }
  }

  MOEFUSE_DEVICE void load_scales(const Slot& slot, const Operand& operand, const Part& part, std::uint32_t to) const {
    const Strided& scales = operand.scales;
    const float* first = static_cast<const float*>(scales.data) + (slot.tile.expert * scales.outer_stride) +
                         (part.first_unit * scales.col_stride);
#pragma unroll 1
    for (int token = thread_; token < part.tokens; token += kTokenLoaderThreads) {
      const float* from = first + (slot.source_rows[table_position(token)] * scales.row_stride);
#pragma unroll 1
      for (int unit = 0; unit < part.units; ++unit, from += scales.col_stride) {
        copy_async<4>(to + (unit * Layout::scale_bytes(part.width)) + (4 * Layout::scale_position(token)), from,
                      (part.first_unit + unit) * kUnitTokenBytes < part.row_bytes);
      }
    }
  }

  const ExpertsParams& params_;
  SharedMemory<Codec>& shared_;
  typename SharedMemory<Codec>::StageCursor stage_;
  int thread_;
};

}  // namespace moefuse::cuda
