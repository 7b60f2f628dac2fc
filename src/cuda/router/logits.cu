// Chooses a tile size for the router's matrix product, and launches it.
#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <span>

#include "cuda/router/direct_logits.cuh"
#include "cuda/router/launch.hpp"
#include "cuda/router/staged_logits.cuh"
#include "cuda/runtime.hpp"

namespace moefuse::cuda::router {
namespace {

using formats::ceil_div;

template <class Method>
__global__ void __launch_bounds__(kLogitsThreads, 1) logits_kernel(const __grid_constant__ LogitsParams params) {
  extern __shared__ uint4 shared_memory[];
  cudaTriggerProgrammaticLaunchCompletion();
  const backend::LogitsCall& call = params.call;
  const Tile tile = Tile::of_block(params, Method::kTileSize);
  // With few tokens the time is memory latency, so the weights set out while the kernel ahead is still running.
  if (Method::kTileSize <= 16 && tile.first_token == 0) {
#pragma unroll 1
    for (int row = 0; row < tile.rows; ++row) {
      prefetch_to_l2(tile.weights(call, row), call.hidden * routing::element_bytes(call.weight));
    }
  }
  cudaGridDependencySynchronize();

  // Made first, so that its bias arrives while the sums are taken.
  const int row = min(static_cast<int>(threadIdx.x) % Method::kTileSize, tile.rows - 1);
  const routing::LogitColumn column(call, tile.first_row + row);
  const auto& sums = Method::sum(params, tile, *reinterpret_cast<typename Method::Shared*>(shared_memory));
  __syncthreads();
  sums.store(tile, column);
}

struct Kernel {
  void (*entry)(LogitsParams);
  int tile_size;
  std::size_t shared_bytes;
};

template <class... Method>
const std::array<Kernel, sizeof...(Method)> kKernels{
    Kernel{logits_kernel<Method>, Method::kTileSize, sizeof(typename Method::Shared)}...};

template <class Product>
std::span<const Kernel> narrow_kernels() {
  return kKernels<DirectLogits<Product, 8>, DirectLogits<Product, 16>, DirectLogits<Product, 32>,
                  DirectLogits<Product, 64>, StagedLogits<Product>>;
}

std::span<const Kernel> kernels_for(DType weights) {
  switch (weights) {
    case DType::kBF16: return narrow_kernels<NarrowProduct<DType::kBF16>>();
    case DType::kF16: return narrow_kernels<NarrowProduct<DType::kF16>>();
    default:
      return kKernels<DirectLogits<WideProduct, 8>, DirectLogits<WideProduct, 16>, DirectLogits<WideProduct, 32>>;
  }
}

struct Plan {
  const Kernel* kernel = nullptr;
  LogitsParams params{};
  std::int64_t blocks = 0;
  std::int64_t cost = std::numeric_limits<std::int64_t>::max();

  void launch(Stream stream) const {
    const Grid grid{.blocks = static_cast<unsigned>(blocks),
                    .threads = kLogitsThreads,
                    .shared_bytes = kernel->shared_bytes,
                    .dependent = true};
    cuda::launch(kernel->entry, grid, stream, params);
  }
};

// Every tile size is bound by what a multiprocessor can read from L2, so a plan costs the rows of tokens and weights
// that the busiest one reads. Tiles take fewer weight rows than they have room for if that occupies idle ones.
Plan plan_for(const backend::LogitsCall& call, int multiprocessors) {
  const int rows = routing::weight_rows(call);
  Plan best;
  for (const Kernel& kernel : kernels_for(call.weight.dtype)) {
    const auto token_tiles = ceil_div<std::int64_t>(call.tokens, kernel.tile_size);
    const int spread = std::max(static_cast<int>(multiprocessors / token_tiles), 1);
    const int tile_rows = std::min(ceil_div(rows, spread), kernel.tile_size);
    const int row_tiles = ceil_div(rows, tile_rows);
    const std::int64_t blocks = token_tiles * row_tiles;
    const std::int64_t cost = ceil_div<std::int64_t>(blocks, multiprocessors) * (kernel.tile_size + tile_rows);
    if (cost >= best.cost) continue;
    const int split_cols = ceil_div(call.hidden, kSplits * kSplitUnit) * kSplitUnit;
    best = {.kernel = &kernel,
            .params = {.call = call, .split_cols = split_cols, .tile_rows = tile_rows, .row_tiles = row_tiles},
            .blocks = blocks,
            .cost = cost};
  }
  return best;
}

}  // namespace

void launch_logits(const backend::LogitsCall& call, backend::Queue queue) {
  const int multiprocessors = multiprocessor_count(queue.device);
  const Plan whole = plan_for(call, multiprocessors);
  // The shared expert's gate can add a whole wave of tiles to a round number of experts. It then runs on its own.
  if (call.shared_gate != nullptr && call.experts > 0) {
    constexpr int kLaunchCost = 32;
    backend::LogitsCall experts_alone = call;
    experts_alone.shared_gate = nullptr;
    backend::LogitsCall gate_alone = call;
    gate_alone.experts = 0;
    const Plan experts = plan_for(experts_alone, multiprocessors);
    const Plan gate = plan_for(gate_alone, multiprocessors);
    if (experts.cost + gate.cost + kLaunchCost < whole.cost) {
      experts.launch(queue.stream);
      gate.launch(queue.stream);
      return;
    }
  }
  whole.launch(queue.stream);
}

}  // namespace moefuse::cuda::router
