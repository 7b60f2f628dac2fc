// Finds a token's best experts with one warp, and with no round for each slot.
//
// The k best experts all lie in the runs of the k lanes whose own best is highest, and none ranks below the k-th such
// best. That leaves few more than k finalists. Groups, lanes and finalists each learn their place in the same way:
// they write their keys to a list, and count the keys that beat their own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/router/runs.cuh"

namespace moefuse::cuda::router {

using routing::kOutOfRace;
using routing::Rank;

// A rank above an index, so that ties go to the lower index. The bits are those of a non-negative double, because two
// of those subtract in one instruction and two 64-bit integers do not. Zero loses to every key.
using Key = double;
inline constexpr unsigned kIndexRoom = 4096;
static_assert(kMaxExperts < kIndexRoom && kMaxTopK <= kLanes);

__device__ __forceinline__ Key key_of(Rank rank, int index) {
  return __longlong_as_double((std::int64_t{rank} * kIndexRoom) + (kIndexRoom - 1 - index));
}

__device__ __forceinline__ int index_of(Key key) { return static_cast<int>(~__double2loint(key) % kIndexRoom); }

// Adding this to a count is one instruction, where adding a comparison's result is two.
__device__ __forceinline__ unsigned sign_of(double value) { return static_cast<unsigned>(__double2hiint(value)) >> 31; }

// Every lane of the warp calls each method. Lanes meet in shared memory, so a __syncwarp() follows each write that
// other lanes read, and precedes each that replaces what they have read.
template <int kBatch>
class Race {
 public:
  using Ranks = Batch<Rank, kBatch>;

  // Of shared memory, for one warp.
  static constexpr int bytes(int experts, const Runs& runs) {
    return static_cast<int>(sizeof(Board) + (rank_quads(runs) * sizeof(uint4)) +
                            (key_pairs(experts) * sizeof(double2)));
  }

  __device__ Race(const backend::RouteCall& call, const Runs& runs, std::byte* memory)
      : call_(call),
        runs_(runs),
        run_(runs.own()),
        board_(*reinterpret_cast<Board*>(memory)),
        ranks_(reinterpret_cast<uint4*>(memory + sizeof(Board))),
        keys_(reinterpret_cast<Key*>(ranks_ + rank_quads(runs))) {
    if (lane_id() == 0) board_.finalists = 0;
  }

  // Calls f(part, offset) for each batch of this lane's run.
  template <class F>
  __device__ __forceinline__ void for_each_batch(const F& f) const {
    int offset = 0;
#pragma unroll 1
    do {  // NOLINT(cppcoreguidelines-avoid-do-while): there is always a first batch, and mostly no other
      f(Run{.first = run_.first + offset, .count = run_.count - offset}, offset);
      offset += kBatch;
    } while (offset < runs_.length);
  }

  // Enters the experts, whose Ranks are ranks_of(part), and gives lane s the expert of slot s, or -1.
  template <class F>
  [[nodiscard]] __device__ __forceinline__ int choose(const F& ranks_of) const {
    routing::GroupRank own;
    for_each_batch([&](Run part, int offset) {
      Ranks ranks = ranks_of(part);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i >= part.count) ranks.values[i] = kOutOfRace;
        own.add(ranks.values[i]);
      }
      store(ranks, offset);
    });
    Rank best = own.best;
    if (runs_.groups > 1) {
      if (place_of_group(own) >= call_.config.top_groups) best = kOutOfRace;
    } else if (call_.config.top_groups < call_.config.groups) {
      best = drop_small_groups();
    }
    list_finalists(best);
    return order_finalists();
  }

 private:
  struct alignas(uint4) Board {
    int experts[kMaxTopK];  // by slot
    int finalists;
  };

  static constexpr int rank_quads(const Runs& runs) {
    return formats::ceil_div(runs.length, kBatch) * (kBatch / kQuad) * kLanes;
  }
  static constexpr int key_pairs(int experts) { return formats::ceil_div(experts + kLanes, 2); }

  // A run's quads lie a warp apart, which spreads the lanes over the banks.
  [[nodiscard]] __device__ uint4& quad_at(int lane, int offset) const {
    return ranks_[(offset * (kLanes / kQuad)) + lane];
  }

  [[nodiscard]] __device__ Rank& rank_at(int lane, unsigned offset) const {
    return reinterpret_cast<Rank*>(&quad_at(lane, static_cast<int>(offset / kQuad * kQuad)))[offset % kQuad];
  }

  __device__ __forceinline__ void store(const Ranks& ranks, int offset) const {
    const Rank* values = ranks.values;
#pragma unroll
    for (int i = 0; i < kBatch; i += kQuad) {
      quad_at(lane_id(), offset + i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    }
  }

  [[nodiscard]] __device__ __forceinline__ Ranks load(int offset) const {
    Ranks ranks;
#pragma unroll
    for (int i = 0; i < kBatch; i += kQuad) {
      const uint4 quad = quad_at(lane_id(), offset + i);
      memcpy(&ranks.values[i], &quad, sizeof(quad));
    }
    return ranks;
  }

  // Follows the list's `count` keys with zeros, and hands it to all lanes.
  __device__ __forceinline__ void close_list(int count) const {
    keys_[count + lane_id()] = 0;
    __syncwarp();
  }

  // How many of the list's `count` keys beat `key`. It reads kStep at a time.
  template <int kStep>
  [[nodiscard]] __device__ __forceinline__ int place_of(Key key, int count) const {
    static_assert(kStep <= kLanes);
    unsigned even = 0;  // two counts, so that their sums overlap
    unsigned odd = 0;
    __builtin_assume(count > 0);
#pragma unroll 1
    for (int first = 0; first < count; first += kStep) {
#pragma unroll
      for (int i = 0; i < kStep; i += 2) {
        const double2 pair = *reinterpret_cast<const double2*>(keys_ + first + i);
        even += sign_of(key - pair.x);
        odd += sign_of(key - pair.y);
      }
    }
    return static_cast<int>(even + odd);
  }

  [[nodiscard]] __device__ __forceinline__ int place_of_group(routing::GroupRank rank) const {
#pragma unroll 1
    for (int distance = 1; distance < 1 << runs_.lanes_log2; distance *= 2) {
      const routing::GroupRank own = rank;
      rank.add(__shfl_xor_sync(kAllLanes, own.best, distance));
      rank.add(__shfl_xor_sync(kAllLanes, own.second, distance));
    }
    const int group = runs_.own_group();
    const Key key = key_of(rank.result(call_.bias != nullptr), group);
    if (runs_.lane_in_group() == 0 && group < runs_.groups) keys_[group] = key;
    close_list(runs_.groups);
    return place_of<8>(key, runs_.groups);
  }

  // For more groups than lanes. Returns the best that is left of this lane's run.
  [[nodiscard]] __device__ Rank drop_small_groups() const {
    const int groups = call_.config.groups;
    const int size = call_.experts / groups;
    const auto for_each_rank = [&](int first, int count, const auto& f) {
#pragma unroll 1
      for (int expert = first; expert < first + count; ++expert) {
        f(rank_at(expert / runs_.length, expert % runs_.length));
      }
    };
    __syncwarp();
    for (int group = lane_id(); group < groups; group += kLanes) {
      routing::GroupRank members;
      for_each_rank(group * size, size, [&](Rank rank) { members.add(rank); });
      keys_[group] = key_of(members.result(call_.bias != nullptr), group);
    }
    close_list(groups);
    for (int group = lane_id(); group < groups; group += kLanes) {
      if (place_of<8>(keys_[group], groups) < call_.config.top_groups) continue;
      for_each_rank(group * size, size, [](Rank& rank) { rank = kOutOfRace; });
    }
    __syncwarp();
    Rank best = kOutOfRace;
    for_each_rank(run_.first, run_.count, [&](Rank rank) { best = max(best, rank); });
    return best;
  }

  // The list's order depends on timing, but no key's place does.
  __device__ __forceinline__ void list_finalists(Rank best) const {
    const Key key = key_of(best, lane_id());
    __syncwarp();
    keys_[lane_id()] = key;
    __syncwarp();
    const bool leads = place_of<kLanes>(key, kLanes) < call_.config.top_k;
    const Rank least = max(__reduce_min_sync(kAllLanes, leads ? best : ~Rank{0}), kOutOfRace + 1);
    __syncwarp();
    if (leads && best != kOutOfRace) {
      for_each_batch([&](Run part, int offset) {
        const Ranks ranks = load(offset);
        unsigned finalists = 0;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) finalists |= ranks.values[i] >= least ? 1U << i : 0;
        Key* next = keys_ + atomicAdd(&board_.finalists, __popc(finalists));
#pragma unroll 1
        while (finalists != 0) {
          const unsigned i = kLanes - 1 - __clz(static_cast<int>(finalists));
          finalists ^= 1U << i;
          *next++ = key_of(rank_at(lane_id(), offset + i), part.first + static_cast<int>(i));
        }
      });
    }
    __syncwarp();
  }

  [[nodiscard]] __device__ __forceinline__ int order_finalists() const {
    const int count = board_.finalists;
    close_list(count);
#pragma unroll 1
    for (int i = lane_id(); i < count; i += kLanes) {
      const Key key = keys_[i];
      const int slot = place_of<16>(key, count);
      if (slot < call_.config.top_k) board_.experts[slot] = index_of(key);
    }
    __syncwarp();
    return lane_id() < call_.config.top_k ? board_.experts[lane_id()] : -1;
  }

  const backend::RouteCall& call_;
  const Runs& runs_;
  Run run_;
  Board& board_;
  uint4* ranks_;
  Key* keys_;
};

}  // namespace moefuse::cuda::router
