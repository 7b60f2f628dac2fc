// The order of a bank's work, as a function from a ticket number to an item. Plain arithmetic, tested on the host.
//
// An expert's tokens are cut into blocks. A block goes through up to three phases, each cut into items, and an item
// waits only for its block's previous phase. Those items hold lower tickets, so some running worker has claimed each of
// them: the queue finishes however few workers are resident, and needs no grid barrier.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/experts/layout.hpp"

namespace moefuse::cuda {

enum class Phase : std::uint8_t { kGateUp, kQuantize, kDown, kEnd };

inline constexpr int kWidthStep = 8;   // wgmma widths are multiples of this
inline constexpr int kTileStrips = 4;  // two warpgroups, two strips each

// A tile of fewer strips shares K out among the idle wgmma slots, which multiplies the tokens that a stage holds.
MOEFUSE_HD constexpr int max_tokens_for(int tile_strips) { return 16 * tile_strips; }

// What a bank's schedule depends on besides the routing.
struct Workload {
  int strips[2];  // by Projection
  int units[2];
  int unit_bytes;
  int max_width;
  int quantized_cols;  // of the intermediate; 0 when the precision leaves it as it is
  int workers;
  int min_tile_strips;  // 2 keeps the order of every sum fixed: only a one-strip tile adds partial sums
};

// No routing makes more blocks than this.
constexpr int max_blocks(int experts, int rows) { return std::min(experts, rows) + (rows / max_tokens_for(2)); }

// How a block's matrix is cut into items.
struct Cut {
  int span = 0;  // strips per item
  int items = 0;
};

// Every choice that can be made before the routing is known. The host makes them, divisions and all, because the rest
// is on the critical path of a one-token call.
struct ScheduleRules {
  struct GateUp {
    Cut cut;
    int least_blocks = 0;  // that call for this cut
    int lag_blocks = 0;    // how far the next phase stays behind
  };

  int max_width = 0;
  int workers = 0;
  GateUp gate_up[3];  // from full tiles to the thinnest
  Cut down;
  Cut tail;  // for the down projection of the last blocks
  int tail_blocks = 0;
  int quantized_cols = 0;

  ScheduleRules() = default;

  explicit ScheduleRules(const Workload& work)
      : max_width(work.max_width), workers(work.workers), quantized_cols(work.quantized_cols) {
    size_gate_up_items(work);
    size_down_items(work);
  }

  // How many blocks an expert's tokens make. Narrow blocks decode the same weights again, so they serve only to occupy
  // workers that too few experts would leave idle.
  [[nodiscard]] MOEFUSE_HD int blocks_for(int tokens, int active_experts) const {
    if (tokens <= max_tokens_for(2)) return std::min(tokens, 1);
    const int to_occupy_all = workers / (active_experts * gate_up[0].cut.items);
    return std::clamp(to_occupy_all, ceil_div(tokens, max_width), ceil_div(tokens, max_tokens_for(2)));
  }

 private:
  static Cut cut(int strips, int span) { return {.span = span, .items = ceil_div(strips, span)}; }

  // A tile that splits K four ways needs four units.
  static int thinnest(const Workload& work, Projection matrix) {
    const int ways = std::min(work.units[matrix], kTileStrips);
    return std::max(work.min_tile_strips, ceil_div(kTileStrips, ways));
  }

  // Full tiles load the fewest tokens per weight; thin ones are for when full ones would make too few waves.
  void size_gate_up_items(const Workload& work) {
    constexpr int kWaves = 3;
    const int strips = work.strips[kGateUp];
    const int lag_items = 5 * work.workers / 2;  // those in hand, and a margin for tiles of unequal width
    for (int span = kTileStrips; GateUp& choice : gate_up) {
      choice.cut = cut(strips, span);
      choice.least_blocks = span > thinnest(work, kGateUp) ? ceil_div(kWaves * work.workers * span, strips) : 0;
      choice.lag_blocks = ceil_div(lag_items, choice.cut.items);
      span = std::max(1, span / 2);
    }
  }

  // With a short K, an item holds several tiles to pay for its ticket. The last blocks are cut finer, so that all
  // workers finish together.
  void size_down_items(const Workload& work) {
    constexpr int kItemBytes = 192 << 10;
    constexpr int kTailItemBytes = 32 << 10;
    const int strip_bytes = work.units[kDown] * work.unit_bytes;
    down = cut(work.strips[kDown], kTileStrips * std::clamp(kItemBytes / (kTileStrips * strip_bytes), 1, 4));
    int span = thinnest(work, kDown);
    while (span < kTileStrips && span * strip_bytes < kTailItemBytes) span *= 2;
    tail = cut(work.strips[kDown], span);
    tail_blocks = ceil_div(3 * work.workers, 2 * down.items);  // a wave and a half of whole items
  }
};

struct TokenRange {
  int first;
  int count;
};

// Cuts tokens into `parts` ranges of near-equal numbers of whole wgmma steps: 170 tokens run as 88 + 82, not 160 + 10.
MOEFUSE_HD TokenRange split_tokens(int tokens, int parts, int part) {
  const int steps = ceil_div(tokens, kWidthStep);
  const int each = steps / parts;
  const int longer = steps % parts;
  const int first = std::min(tokens, kWidthStep * ((part * each) + std::min(part, longer)));
  return {.first = first, .count = std::min(tokens - first, kWidthStep * (each + (part < longer ? 1 : 0)))};
}

struct Item {
  Phase phase;
  int block;
  int index;  // among its block's items of that phase
  int span;   // strips per item
};

// The strips that an item multiplies, `tile_strips` at a time.
struct StripRange {
  int first;
  int count;
  int tile_strips;
};

// A block with too many tokens for thin tiles merges neighbouring items: the first takes all, the rest nothing.
// One-strip tiles sum in another order, so whether they serve depends on the expert, not on the block that a token
// happens to be sorted into.
MOEFUSE_HD StripRange strips_of(const Item& item, int matrix_strips, int tokens, int expert_tokens) {
  int span = item.span;
  if (span == 1 && expert_tokens > max_tokens_for(1)) span = 2;
  if (span == 2 && tokens > max_tokens_for(2)) span = kTileStrips;
  const int first = item.index * item.span;
  const bool merged_away = span != item.span && (first & (span - 1)) != 0;
  return {.first = first,
          .count = merged_away ? 0 : std::min(span, matrix_strips - first),
          .tile_strips = std::min(span, int{kTileStrips})};
}

// Blocks are taken in bands. Round r holds the gate/up items of band r, then the quantize and down items of earlier
// bands, far enough behind that their inputs are ready, and near enough that those are still in L2. Mixing the phases
// also spreads the down projection's stores under the gate/up's arithmetic.
class alignas(16) Schedule {
 public:
  Schedule() = default;

  MOEFUSE_HD Schedule(const ScheduleRules& rules, int blocks, int rows, int active_experts)
      : blocks_(blocks), down_(rules.down), tail_(rules.tail), weights_reused_(4 * blocks > 5 * active_experts) {
    // An expert's blocks share a band, and so read its weights at the same time.
    if (weights_reused_) band_shift_ = blocks > 4 * active_experts ? 3 : blocks > 2 * active_experts ? 2 : 1;
    bands_ = bands_of(blocks);
    tail_band_ = std::max(0, bands_ - bands_of(rules.tail_blocks));

    const auto& [full, half, thinnest] = rules.gate_up;
    const ScheduleRules::GateUp choice = blocks >= full.least_blocks   ? full
                                         : blocks >= half.least_blocks ? half
                                                                       : thinnest;
    gate_up_ = choice.cut;
    quantize_lag_ = down_lag_ = std::min(bands_of(choice.lag_blocks), bands_);
    if (rules.quantized_cols > 0) {
      // About 2^16 values an item.
      const std::int64_t size = std::int64_t{rows} * rules.quantized_cols >> 16;
      quantize_items_ = size > 4 * blocks ? 8 : size > 2 * blocks ? 4 : size > blocks ? 2 : 1;
      down_lag_ += quantize_lag_ < bands_ ? (quantize_lag_ + 1) / 2 : bands_;
    }
    items_ = items_through(blocks, blocks, blocks);
  }

  [[nodiscard]] MOEFUSE_HD int blocks() const { return blocks_; }
  [[nodiscard]] MOEFUSE_HD int items() const { return items_; }
  [[nodiscard]] MOEFUSE_HD int quantize_items() const { return quantize_items_; }
  [[nodiscard]] MOEFUSE_HD bool weights_reused() const { return weights_reused_; }

  // The Block::progress that lets a phase start.
  [[nodiscard]] MOEFUSE_HD int progress_before(Phase phase, int gate_up_strips) const {
    if (phase == Phase::kGateUp) return 0;
    return gate_up_strips + (phase == Phase::kDown ? quantize_items_ : 0);
  }

  [[nodiscard]] MOEFUSE_HD Item item(int ticket) const {
    // Every worker's first ticket takes this short cut, unless experts have several blocks.
    if (band_shift_ == 0 && ticket < quantize_lag_ * gate_up_.items) {
      return {.phase = Phase::kGateUp,
              .block = ticket / gate_up_.items,
              .index = ticket % gate_up_.items,
              .span = gate_up_.span};
    }
    int round = 0;
    for (int end = bands_ + down_lag_; end - round > 1;) {
      const int middle = (round + end) / 2;
      if (items_before(middle) <= ticket) {
        round = middle;
      } else {
        end = middle;
      }
    }

    int rest = ticket - items_before(round);
    const int gate_up_items = gate_up_.items * blocks_in(round);
    if (rest < gate_up_items) return in_band(Phase::kGateUp, round, rest, gate_up_.span);
    rest -= gate_up_items;
    const int quantize_items = quantize_items_ * blocks_in(round - quantize_lag_);
    if (rest < quantize_items) return in_band(Phase::kQuantize, round - quantize_lag_, rest, 0);
    const int band = round - down_lag_;
    return in_band(Phase::kDown, band, rest - quantize_items, band < tail_band_ ? down_.span : tail_.span);
  }

 private:
  [[nodiscard]] MOEFUSE_HD int bands_of(int blocks) const { return (blocks + (1 << band_shift_) - 1) >> band_shift_; }
  [[nodiscard]] MOEFUSE_HD int blocks_before(int band) const {
    return std::min(std::max(band, 0) << band_shift_, blocks_);
  }
  [[nodiscard]] MOEFUSE_HD int blocks_in(int band) const { return blocks_before(band + 1) - blocks_before(band); }

  // Of the first so many blocks of each phase.
  [[nodiscard]] MOEFUSE_HD int items_through(int gate_up_blocks, int quantize_blocks, int down_blocks) const {
    const int tail_blocks = std::max(0, down_blocks - (tail_band_ << band_shift_));
    return (gate_up_.items * gate_up_blocks) + (quantize_items_ * quantize_blocks) +
           (down_.items * (down_blocks - tail_blocks)) + (tail_.items * tail_blocks);
  }
  [[nodiscard]] MOEFUSE_HD int items_before(int round) const {
    return items_through(blocks_before(round), blocks_before(round - quantize_lag_), blocks_before(round - down_lag_));
  }

  [[nodiscard]] MOEFUSE_HD Item in_band(Phase phase, int band, int position, int span) const {
    const int blocks = blocks_in(band);
    return {
        .phase = phase, .block = blocks_before(band) + (position % blocks), .index = position / blocks, .span = span};
  }

  int blocks_ = 0;
  int band_shift_ = 0;  // log2 of the blocks in a band
  int bands_ = 0;
  Cut gate_up_;
  Cut down_;
  Cut tail_;
  int tail_band_ = 0;  // the first band whose down projection is cut as tail_
  int quantize_items_ = 0;
  int quantize_lag_ = 0;  // in bands
  int down_lag_ = 0;
  int items_ = 0;
  bool weights_reused_ = false;
};

// Up to max_width consecutive rows of one expert, and the progress of their phases.
struct alignas(16) Block {
  std::int16_t expert;
  std::int16_t tokens;
  int expert_tokens;
  int row;
  int progress;  // gate/up strips finished, then quantize items finished on top of them
};

// A bank's part of the plan. The plan kernel writes all of it, so the workspace may hold anything before a call.
struct alignas(16) WorkQueue {
  Schedule schedule;
  unsigned next_ticket;
};

}  // namespace moefuse::cuda
