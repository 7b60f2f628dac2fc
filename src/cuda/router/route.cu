// Chooses experts, a warp for each token. Lane l looks after entries l, l + 32, ... of the token's arrays.
#include <cstdint>
#include <limits>

#include "core/routing.hpp"
#include "cuda/router/instructions.cuh"
#include "cuda/router/launch.hpp"
#include "cuda/runtime.hpp"

namespace moefuse::cuda::router {
namespace {

using backend::RouteCall;
using routing::kOutOfRace;
using routing::Rank;
using routing::SoftmaxTerms;

constexpr int kWarps = 4;
// Arrays are padded to whole batches, so that a lane has kBatch loads in flight and tests no bounds in a scan.
constexpr int kBatch = 8;
constexpr int kWarpBatch = kBatch * kLanes;
static_assert(kMaxTopK <= kLanes, "a lane holds one slot");

constexpr int padded(int count) { return formats::ceil_div(count, kWarpBatch) * kWarpBatch; }

__device__ int lane_id() { return static_cast<int>(threadIdx.x) % kLanes; }

// Calls f(index) for this lane's entries of a padded array.
template <class F>
__device__ __forceinline__ void for_own(int count, const F& f) {
#pragma unroll 1
  for (int first = lane_id(); first < padded(count); first += kWarpBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) f(first + (i * kLanes));
  }
}

// Sets this lane's entries to f(index). A batch is computed before any of it is stored, since the compiler would not
// move one entry's loads above the store of the entry before.
template <class F>
__device__ __forceinline__ void assign_own(Rank* ranks, int count, const F& f) {
#pragma unroll 1
  for (int first = lane_id(); first < padded(count); first += kWarpBatch) {
    Rank batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = f(first + (i * kLanes));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ranks[first + (i * kLanes)] = first + (i * kLanes) < count ? batch[i] : kOutOfRace;
  }
}

// Takes the `take` best out of the race, and gives lane s the index of the s-th, or -1. It touches only a lane's own
// entries, so it needs no barrier.
__device__ int take_best(Rank* ranks, int count, int take) {
  Rank own_rank = kOutOfRace;
  int own_index = 0;
  const auto scan = [&] {
    own_rank = kOutOfRace;
    for_own(count, [&](int index) {
      const Rank rank = ranks[index];
      own_index = rank > own_rank ? index : own_index;
      own_rank = max(rank, own_rank);
    });
  };
  int result = -1;
  bool stale = true;
  for (int slot = 0; slot < take; ++slot) {
    if (stale) scan();
    const Rank best = __reduce_max_sync(kAllLanes, own_rank);
    if (best == kOutOfRace) break;
    const int winner = __reduce_min_sync(kAllLanes, own_rank == best ? own_index : std::numeric_limits<int>::max());
    if (lane_id() == slot) result = winner;
    stale = lane_id() == winner % kLanes;
    if (stale) ranks[winner] = kOutOfRace;
  }
  return result;
}

__device__ float warp_sum(float value) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// One token's arrays in shared memory, and the steps that work on them.
class Race {
 public:
  static constexpr int words(const RouteCall& call) { return (3 * padded(call.experts)) + padded(call.config.groups); }

  __device__ Race(const RouteCall& call, std::uint32_t* memory)
      : call_(call),
        logits_(reinterpret_cast<float*>(memory)),
        biases_(logits_ + padded(call.experts)),
        ranks_(memory + (2 * padded(call.experts))),
        group_ranks_(ranks_ + padded(call.experts)) {}

  // With the type a constant in each branch, a batch's loads go out together.
  __device__ void load(std::int64_t token) const {
    switch (call_.logits.dtype) {
      case DType::kBF16: load_as<DType::kBF16>(token); break;
      case DType::kF16: load_as<DType::kF16>(token); break;
      default: load_as<DType::kF32>(token); break;
    }
    __syncwarp();
  }

  [[nodiscard]] __device__ SoftmaxTerms softmax_terms() const {
    Rank best = kOutOfRace;
    for_own(call_.experts, [&](int e) { best = max(best, routing::rank_of(logits_[e])); });
    const float largest = routing::value_of(__reduce_max_sync(kAllLanes, best));
    float sum = 0;
    for_own(call_.experts, [&](int e) { sum += expf(logits_[e] - largest); });
    return {.largest = largest, .sum = warp_sum(sum)};
  }

  // Lane s gets the expert of slot s.
  [[nodiscard]] __device__ int choose(SoftmaxTerms softmax) const {
    const RouterConfig& config = call_.config;
    const auto rank_biased = [&](Scoring constant) {
      assign_own(ranks_, call_.experts,
                 [&](int e) { return routing::biased_rank(logits_[e], biases_[e], constant, softmax); });
    };
    if (call_.bias == nullptr) {
      assign_own(ranks_, call_.experts, [&](int e) { return routing::rank_of(logits_[e]); });
    } else {
      switch (config.scoring) {
        case Scoring::kSoftmax: rank_biased(Scoring::kSoftmax); break;
        case Scoring::kSigmoid: rank_biased(Scoring::kSigmoid); break;
        case Scoring::kSqrtSoftplus: rank_biased(Scoring::kSqrtSoftplus); break;
      }
    }
    if (config.top_groups < config.groups) keep_best_groups();
    return take_best(ranks_, call_.experts, config.top_k);
  }

  [[nodiscard]] __device__ float logit(int expert) const { return logits_[expert]; }

 private:
  template <DType kType>
  __device__ void load_as(std::int64_t token) const {
#pragma unroll 1
    for (int first = lane_id(); first < padded(call_.experts); first += kWarpBatch) {
      float logits[kBatch];
      float biases[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int e = min(first + (i * kLanes), call_.experts - 1);
        logits[i] = formats::load_float(call_.logits.data, kType, formats::offset_of(call_.logits, 0, token, e));
        biases[i] = call_.bias == nullptr ? 0 : call_.bias[e];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int e = first + (i * kLanes);
        logits_[e] = e < call_.experts ? logits[i] : -std::numeric_limits<float>::infinity();
        biases_[e] = biases[i];
      }
    }
  }

  __device__ void keep_best_groups() const {
    constexpr int kLanesPerGroup = 4;
    const int groups = call_.config.groups;
    const int size = call_.experts / groups;
    assign_own(group_ranks_, groups, [](int /*group*/) { return kOutOfRace; });
    __syncwarp();  // here and below, lanes go on to entries that others wrote
    for (int first = 0; first < groups; first += kLanes / kLanesPerGroup) {
      const int group = min(first + (lane_id() / kLanesPerGroup), groups - 1);
      routing::GroupRank rank;
#pragma unroll 4
      for (int i = lane_id() % kLanesPerGroup; i < size; i += kLanesPerGroup) rank.add(ranks_[(group * size) + i]);
      for (int distance = 1; distance < kLanesPerGroup; distance *= 2) {
        const routing::GroupRank own = rank;
        rank.add(__shfl_xor_sync(kAllLanes, own.best, distance));
        rank.add(__shfl_xor_sync(kAllLanes, own.second, distance));
      }
      if (lane_id() == (group - first) * kLanesPerGroup) group_ranks_[group] = rank.result(call_.bias != nullptr);
    }
    __syncwarp();
    take_best(group_ranks_, groups, call_.config.top_groups);
    __syncwarp();
    assign_own(ranks_, call_.experts, [&](int e) {
      const Rank rank = ranks_[e];
      const bool group_taken = group_ranks_[min(e / size, groups - 1)] == kOutOfRace;
      return group_taken ? rank : kOutOfRace;
    });
  }

  const RouteCall& call_;
  float* logits_;
  float* biases_;
  Rank* ranks_;
  Rank* group_ranks_;
};

__global__ void __launch_bounds__(kWarps* kLanes) route_kernel(const __grid_constant__ RouteCall call) {
  extern __shared__ std::uint32_t shared_words[];
  cudaTriggerProgrammaticLaunchCompletion();
  if (blockIdx.x == 0) {
    const int bytes = call.experts * static_cast<int>(sizeof(float));
    if (call.bias != nullptr) prefetch_to_l2(call.bias, bytes);
    if (call.expert_scale != nullptr) prefetch_to_l2(call.expert_scale, bytes);
  }
  cudaGridDependencySynchronize();

  const int warp = static_cast<int>(threadIdx.x) / kLanes;
  const std::int64_t token = (std::int64_t{blockIdx.x} * kWarps) + warp;
  if (token >= call.tokens) return;
  const RouterConfig& config = call.config;
  const int slot = lane_id();
  const bool hashed = call.hash_table.data != nullptr;

  int expert = hashed && slot < config.top_k ? routing::hashed_expert(call, token, slot) : -1;
  const Race race(call, shared_words + (warp * Race::words(call)));
  race.load(token);
  const SoftmaxTerms softmax = config.scoring == Scoring::kSoftmax ? race.softmax_terms() : SoftmaxTerms{};
  if (!hashed) expert = race.choose(softmax);

  const float score = expert < 0 ? 0 : routing::score_of(race.logit(expert), config.scoring, softmax);
  const float sum = warp_sum(score);
  if (slot < config.top_k) {
    call.ids[(token * config.top_k) + slot] = expert;
    call.weights[(token * config.top_k) + slot] = routing::weight_of(call, expert, score, sum);
  }
}

}  // namespace

void launch_route(const RouteCall& call, backend::Queue queue) {
  const Grid grid{.blocks = static_cast<unsigned>(formats::ceil_div<std::int64_t>(call.tokens, kWarps)),
                  .threads = kWarps * kLanes,
                  .shared_bytes = sizeof(std::uint32_t) * kWarps * Race::words(call),
                  .dependent = true};
  launch(route_kernel, grid, queue.stream, call);
}

}  // namespace moefuse::cuda::router
