// Chooses experts and weights them, a warp for each token. With few tokens the time is that of one warp's instructions,
// so each count of experts gets a kernel that reads a lane's share in one go.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/router/launch.hpp"
#include "cuda/router/race.cuh"
#include "cuda/router/scores.cuh"
#include "cuda/runtime.hpp"

namespace moefuse::cuda::router {
namespace {

using backend::RouteCall;
using routing::SoftmaxTerms;

constexpr int kWarps = 4;
constexpr int kLeastResidentBlocks = 8;  // leaves the compiler 64 registers, to keep many loads in flight
constexpr unsigned kFewBlocks = 2;

struct RouteParams {
  RouteCall call;
  Runs runs;
  int warp_bytes;  // of shared memory
};

__device__ float warp_sum(float value) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <class Reader>
class TokenRouter {
 public:
  __device__ TokenRouter(const RouteParams& params, std::int64_t token, std::byte* memory)
      : call_(params.call), token_(token), race_(params.call, params.runs, memory) {}

  // Lane s looks after slot s.
  __device__ __forceinline__ void run() const {
    const RouterConfig& config = call_.config;
    const int slot = lane_id();
    const bool hashed = call_.hash_table.data != nullptr;
    // Otherwise a softmax's sum cancels, and its largest logit is that of the first slot.
    const bool whole_softmax =
        config.scoring == Scoring::kSoftmax && (hashed || call_.bias != nullptr || !config.normalize);
    SoftmaxTerms softmax = whole_softmax ? softmax_terms() : SoftmaxTerms{};

    int expert = -1;
    if (!hashed) {
      expert = race_.choose([&](Run part) { return ranks_of(part, softmax); });
    } else if (slot < config.top_k) {
      expert = routing::hashed_expert(call_, token_, slot);
    }

    const float logit = Reader::element(call_.logits, token_, max(expert, 0));
    if (config.scoring == Scoring::kSoftmax && !whole_softmax) softmax.largest = __shfl_sync(kAllLanes, logit, 0);
    const float score = routing::score_of(logit, config.scoring, softmax);
    const float sum = warp_sum(expert < 0 ? 0 : score);
    if (slot < config.top_k) {
      call_.ids[(token_ * config.top_k) + slot] = expert;
      call_.weights[(token_ * config.top_k) + slot] = routing::weight_of(call_, expert, score, sum);
    }
  }

 private:
  static constexpr int kBatch = Reader::kBatch;
  using Floats = Batch<float, kBatch>;
  using Ranks = Batch<Rank, kBatch>;

  [[nodiscard]] __device__ __forceinline__ SoftmaxTerms softmax_terms() const {
    const auto for_each_logit = [&](const auto& f) {
      race_.for_each_batch([&](Run part, int /*offset*/) {
        const Floats logits = Reader::read(call_.logits, token_, part);
#pragma unroll
        for (const float logit : logits.values) f(logit);
      });
    };
    Rank best = kOutOfRace;
    for_each_logit([&](float logit) { best = max(best, rank_of_sum(logit, 0)); });
    const float largest = routing::value_of(__reduce_max_sync(kAllLanes, best));
    float sum = 0;
    for_each_logit([&](float logit) { sum += quick_exp(logit - largest); });
    return {.largest = largest, .sum = warp_sum(sum)};
  }

  [[nodiscard]] __device__ __forceinline__ Ranks ranks_of(Run part, SoftmaxTerms softmax) const {
    const Floats logits = Reader::read(call_.logits, token_, part);
    if (call_.bias == nullptr) {
      Ranks ranks;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) ranks.values[i] = rank_of_sum(logits.values[i], 0);
      return ranks;
    }
    const Floats biases = Reader::read({.data = call_.bias, .dtype = DType::kF32, .col_stride = 1}, 0, part);
    switch (call_.config.scoring) {
      case Scoring::kSoftmax: return biased_ranks<Scoring::kSoftmax>(logits, biases, softmax);
      case Scoring::kSigmoid: return biased_ranks<Scoring::kSigmoid>(logits, biases, softmax);
      default: return biased_ranks<Scoring::kSqrtSoftplus>(logits, biases, softmax);
    }
  }

  template <Scoring kScoring>
  __device__ __forceinline__ static Ranks biased_ranks(const Floats& logits, const Floats& biases,
                                                       SoftmaxTerms softmax) {
    Ranks ranks;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      ranks.values[i] = rank_of_sum(quick_score<kScoring>(logits.values[i], softmax), biases.values[i]);
    }
    return ranks;
  }

  const RouteCall& call_;
  std::int64_t token_;
  Race<kBatch> race_;
};

template <class Reader>
__global__ void __launch_bounds__(kWarps* kLanes, kLeastResidentBlocks)
    route_kernel(const __grid_constant__ RouteParams params) {
  extern __shared__ uint4 shared_memory[];
  const RouteCall& call = params.call;
  // Behind a larger grid, the next kernel's blocks would take the room of those that have yet to start.
  if (gridDim.x <= kFewBlocks) cudaTriggerProgrammaticLaunchCompletion();
  if (blockIdx.x == 0) {
    const int bytes = call.experts * static_cast<int>(sizeof(float));
    if (call.bias != nullptr) prefetch_to_l2(call.bias, bytes);
    if (call.expert_scale != nullptr) prefetch_to_l2(call.expert_scale, bytes);
  }
  const int warp = static_cast<int>(threadIdx.x) / kLanes;
  const std::int64_t token = (std::int64_t{blockIdx.x} * kWarps) + warp;
  if (token >= call.tokens) return;
  const TokenRouter<Reader> router(params, token,
                                   reinterpret_cast<std::byte*>(shared_memory) + (warp * params.warp_bytes));
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  router.run();
}

// Blocks that start while the kernel ahead still runs would all pile onto the few multiprocessors that it leaves free.
// A block that asks for this much shared memory keeps each one to its even share.
std::size_t bytes_that_spread(unsigned blocks, int multiprocessors) {
  constexpr std::size_t kMultiprocessorBytes = std::size_t{228} * 1024;
  constexpr std::size_t kReservedBytes = 1024;  // for each block
  const unsigned share = formats::ceil_div<unsigned>(blocks, multiprocessors);
  const std::size_t too_many = kMultiprocessorBytes / (share + 1);
  return blocks <= kFewBlocks || too_many < kReservedBytes ? 0 : too_many + 1 - kReservedBytes;
}

template <class Reader>
void launch_with(const RouteCall& call, const Runs& runs, backend::Queue queue) {
  const RouteParams params{.call = call, .runs = runs, .warp_bytes = Race<Reader::kBatch>::bytes(call.experts, runs)};
  const auto blocks = static_cast<unsigned>(formats::ceil_div<std::int64_t>(call.tokens, kWarps));
  const Grid grid{.blocks = blocks,
                  .threads = kWarps * kLanes,
                  .shared_bytes = std::max(std::size_t{kWarps} * params.warp_bytes,
                                           bytes_that_spread(blocks, multiprocessor_count(queue.device))),
                  .dependent = true};
  launch(route_kernel<Reader>, grid, queue.stream, params);
}

bool runs_are_quads(const RouteCall& call, const Runs& runs) {
  const auto aligned = [](const void* data) { return reinterpret_cast<std::uintptr_t>(data) % sizeof(float4) == 0; };
  const backend::Strided& logits = call.logits;
  return logits.dtype == DType::kF32 && logits.col_stride == 1 && logits.row_stride % kQuad == 0 &&
         runs.group_size % kQuad == 0 && aligned(logits.data) && aligned(call.bias);
}

}  // namespace

void launch_route(const RouteCall& call, backend::Queue queue) {
  const Runs runs = Runs::of(call);
  if (!runs_are_quads(call, runs)) return launch_with<ElementReader>(call, runs, queue);
  switch (runs.length / kQuad) {
    case 1: return launch_with<QuadReader<1>>(call, runs, queue);
    case 2: return launch_with<QuadReader<2>>(call, runs, queue);
    case 3: return launch_with<QuadReader<3>>(call, runs, queue);
    default: return launch_with<QuadReader<4>>(call, runs, queue);
  }
}

}  // namespace moefuse::cuda::router
