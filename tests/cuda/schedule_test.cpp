// Runs the GPU's work queue on the host, with workers that advance in a random order.
#include "cuda/experts/schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

namespace moefuse::cuda {
namespace {

class Simulation {
 public:
  Simulation(const Workload& work, const std::vector<int>& counts) : work_(work) {
    const int rows = std::accumulate(counts.begin(), counts.end(), 0);
    const int active = static_cast<int>(std::ranges::count_if(counts, [](int count) { return count > 0; }));
    const ScheduleRules rules(work_);
    for (const int count : counts) add_blocks(count, rules.blocks_for(count, active));
    EXPECT_LE(blocks_.size(), max_blocks(static_cast<int>(counts.size()), rows));
    schedule_ = Schedule(rules, static_cast<int>(blocks_.size()), rows, active);
  }

  // A worker claims a few items ahead and finishes them in order, as a thread block does.
  void run(int workers, std::mt19937& random) {
    constexpr std::size_t kClaimedAhead = 4;
    std::vector<std::deque<Item>> claimed(workers);
    int ticket = 0;
    for (bool moved = true; moved;) {
      moved = false;
      std::ranges::shuffle(claimed, random);
      for (std::deque<Item>& items : claimed) {
        if (ticket < schedule_.items() && items.size() < kClaimedAhead) {
          items.push_back(schedule_.item(ticket++));
          moved = true;
          if (random() % 2 == 0) continue;
        }
        if (!items.empty() && is_ready(items.front())) {
          finish(items.front());
          items.pop_front();
          moved = true;
        }
      }
    }
    EXPECT_TRUE(std::ranges::all_of(claimed, [](const auto& items) { return items.empty(); })) << "deadlock";
  }

  void expect_all_done_once() const {
    for (const State& block : blocks_) {
      ASSERT_EQ(block.visits[kGateUp], std::vector<int>(work_.strips[kGateUp], 1));
      ASSERT_EQ(block.visits[kDown], std::vector<int>(work_.strips[kDown], 1));
      ASSERT_EQ(block.quantized_tokens, work_.quantized_cols > 0 ? block.tokens : 0);
    }
  }

 private:
  struct State {
    int tokens = 0;
    int expert_tokens = 0;
    int progress = 0;
    int quantized_tokens = 0;
    std::array<std::vector<int>, 2> visits;  // of each strip, by Projection
  };

  void add_blocks(int count, int parts) {
    int next = 0;
    for (int part = 0; part < parts; ++part) {
      const TokenRange range = split_tokens(count, parts, part);
      EXPECT_EQ(range.first, next);
      EXPECT_GT(range.count, 0);
      EXPECT_LE(range.count, work_.max_width);
      next += range.count;
      blocks_.push_back({.tokens = range.count,
                         .expert_tokens = count,
                         .visits = {std::vector<int>(work_.strips[kGateUp]), std::vector<int>(work_.strips[kDown])}});
    }
    EXPECT_EQ(next, count);
  }

  [[nodiscard]] bool is_ready(const Item& item) const {
    return blocks_.at(item.block).progress >= schedule_.progress_before(item.phase, work_.strips[kGateUp]);
  }

  void finish(const Item& item) {
    State& block = blocks_.at(item.block);
    if (item.phase == Phase::kQuantize) {
      block.quantized_tokens += split_tokens(block.tokens, schedule_.quantize_items(), item.index).count;
      ++block.progress;
      return;
    }
    const Projection matrix = item.phase == Phase::kGateUp ? kGateUp : kDown;
    const StripRange strips = strips_of(item, work_.strips[matrix], block.tokens, block.expert_tokens);
    if (strips.tile_strips < kTileStrips) {
      EXPECT_LE(block.tokens, max_tokens_for(strips.tile_strips));
      EXPECT_GE(work_.units[matrix] * strips.tile_strips, kTileStrips);
      EXPECT_GE(strips.tile_strips, work_.min_tile_strips);
    }
    for (int i = 0; i < strips.count; ++i) ++block.visits.at(matrix).at(strips.first + i);
    if (matrix == kGateUp) block.progress += strips.count;
  }

  Workload work_;
  std::vector<State> blocks_;
  Schedule schedule_;
};

TEST(Schedule, CoversEveryTileOnceAndFinishesWithAnyNumberOfWorkers) {
  for (unsigned seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
    const auto any_size_up_to = [&](int log2_most) { return up_to(1 << up_to(log2_most)); };
    const Workload work{.strips = {2 * any_size_up_to(6), 2 * any_size_up_to(6)},
                        .units = {any_size_up_to(7), any_size_up_to(7)},
                        .unit_bytes = 1024 * up_to(8),
                        .max_width = 32 * up_to(5),
                        .quantized_cols = seed % 3 == 0 ? 8 * any_size_up_to(12) : 0,
                        .workers = seed % 4 == 0 ? up_to(132) : 132,
                        .min_tile_strips = up_to(2)};
    std::vector<int> counts(any_size_up_to(8));
    const int usual = any_size_up_to(9);
    for (int& count : counts) count = up_to(usual + 1) - 1;
    if (seed % 5 == 0) counts.front() += any_size_up_to(13);  // one hot expert

    // Fewer workers may be resident than the schedule was made for.
    for (const int resident : {1, up_to(work.workers), work.workers}) {
      Simulation simulation(work, counts);
      simulation.run(resident, random);
      simulation.expect_all_done_once();
    }
  }
}

TEST(Schedule, ALoneExpertMakesBlocksForIdleWorkers) {
  const ScheduleRules rules({.strips = {64, 80},
                             .units = {80, 32},
                             .unit_bytes = 2304,
                             .max_width = 160,
                             .workers = 132,
                             .min_tile_strips = 1});
  EXPECT_EQ(rules.blocks_for(200, 1), 7);
  EXPECT_EQ(rules.blocks_for(200, 16), 2);
  EXPECT_EQ(rules.blocks_for(32, 1), 1);
}

TEST(Schedule, TokensAreSplitEvenlyInWholeSteps) {
  EXPECT_EQ(split_tokens(170, 2, 0).count, 88);
  EXPECT_EQ(split_tokens(170, 2, 1).count, 82);
  EXPECT_EQ(split_tokens(3, 4, 1).count, 0);
}

}  // namespace
}  // namespace moefuse::cuda
