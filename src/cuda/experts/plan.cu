// The plan: sorts a call's routes by expert, cuts each expert's rows into blocks, and starts each bank's queue. Spare
// thread blocks of the same kernel quantize the input meanwhile.
//
// Rows of one expert come in whatever order the atomics give. No result depends on it: a token's sums are computed the
// same way in any column of any tile.
#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "cuda/experts/input_jobs.cuh"
#include "cuda/experts/kernels.hpp"
#include "cuda/runtime.hpp"
#include "formats/route_slots.hpp"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kExpertsPerThread = kMaxExperts / kThreads;
constexpr int kTermsInFlight = 4;
constexpr int kMaxSlices = 32;

using ExpertValues = int[kExpertsPerThread];  // of experts kExpertsPerThread * threadIdx.x and on
using Scan = cub::BlockScan<std::int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

MOEFUSE_DEVICE int own_expert(int i) { return (kExpertsPerThread * static_cast<int>(threadIdx.x)) + i; }

// The previous kernel may still be using the workspace, or writing the inputs. The next one waits for this one to
// finish before it reads anything, so it may be launched at once.
MOEFUSE_DEVICE void join_stream() {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
}

struct Destination {
  int bank = -1;
  int counter = 0;
};

MOEFUSE_DEVICE Destination destination_of(const PlanParams& params, int slot, std::int64_t id) {
  if (slot >= params.top_k) {
    const int bank = params.routed_banks + slot - params.top_k;
    return {.bank = bank, .counter = params.banks[bank].first_counter};
  }
  for (int index = 0; index < params.routed_banks && id >= 0; ++index) {
    const BankPlan& bank = params.banks[index];
    std::int64_t expert = id - bank.first_expert;
    if (bank.expert_map != nullptr) expert = id < bank.map_size ? bank.expert_map[id] : -1;
    if (expert >= 0 && expert < bank.experts) {
      return {.bank = index, .counter = bank.first_counter + static_cast<int>(expert)};
    }
  }
  return {};
}

// Calls visit(term, token, destination, weight) on this block's slice of the terms.
template <class Visit>
MOEFUSE_DEVICE void for_each_term(const PlanParams& params, Visit visit) {
  const int per_token = params.terms_per_token();
  const int per_slice = ceil_div(params.tokens * per_token, params.slices);
  const int begin = static_cast<int>(blockIdx.x) * per_slice;
  const int end = std::min(begin + per_slice, params.tokens * per_token);
  for (int first = begin + static_cast<int>(threadIdx.x); first < end; first += kTermsInFlight * kThreads) {
    std::int64_t ids[kTermsInFlight] = {};
    float weights[kTermsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      const int term = first + (i * kThreads);
      if (term >= end) break;
      if (term % per_token >= params.top_k) continue;
      ids[i] = formats::route_id(params.ids, params.weights, term / per_token, term % per_token);
      weights[i] = formats::route_weight(params.ids, params.weights, term / per_token, term % per_token);
    }
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      const int term = first + (i * kThreads);
      if (term >= end) break;
      visit(term, term / per_token, destination_of(params, term % per_token, ids[i]), weights[i]);
    }
  }
}

MOEFUSE_DEVICE void clear_counters(int* counters, int count) {
  for (int i = static_cast<int>(threadIdx.x); i < count; i += kThreads) counters[i] = 0;
  __syncthreads();
}

MOEFUSE_DEVICE void count_terms(const PlanParams& params, int* counters) {
  for_each_term(params, [&](int /*term*/, int /*token*/, Destination to, float /*weight*/) {
    if (to.bank >= 0) atomicAdd(counters + to.counter, 1);
  });
  __syncthreads();
}

// Exclusive sums of two counts at once.
struct CountPair {
  int first;
  int second;
};
MOEFUSE_DEVICE CountPair scan_pair(CountPair own, CountPair& total) {
  __shared__ Scan::TempStorage storage;
  std::int64_t before = 0;
  std::int64_t sum = 0;
  Scan(storage).ExclusiveSum(std::bit_cast<std::int64_t>(own), before, sum);
  __syncthreads();  // the next scan reuses the storage
  total = std::bit_cast<CountPair>(sum);
  return std::bit_cast<CountPair>(before);
}

// Returns the rows of this thread's experts' predecessors; `total` gets all rows and the experts that have any.
MOEFUSE_DEVICE int scan_rows(const ExpertValues& counts, CountPair& total) {
  CountPair own{};
  for (const int count : counts) own = {.first = own.first + count, .second = own.second + (count > 0 ? 1 : 0)};
  return scan_pair(own, total).first;
}

MOEFUSE_DEVICE void start_queue(const BankPlan& bank, const ExpertValues& starts, const ExpertValues& counts,
                                CountPair rows_and_experts) {
  const auto [rows, active_experts] = rows_and_experts;
  const int capacity = block_capacity(bank.work, rows, active_experts);
  const auto blocks_for = [&](int count) { return count <= capacity ? std::min(count, 1) : ceil_div(count, capacity); };
  CountPair own{};
  for (const int count : counts) own.first += blocks_for(count);
  CountPair total{};
  int block = scan_pair(own, total).first;

  // Only overlapping groups, which are the caller's mistake, can make more blocks than there is room for.
  if (threadIdx.x == kThreads - 1) {
    *bank.queue = {.schedule = Schedule(bank.work, std::min(total.first, bank.max_blocks), rows, active_experts),
                   .next_ticket = 0};
  }
#pragma unroll
  for (int i = 0; i < kExpertsPerThread; ++i) {
    const int parts = blocks_for(counts[i]);
    for (int part = 0; part < parts && block < bank.max_blocks; ++part) {
      const TokenRange range = parts == 1 ? TokenRange{0, counts[i]} : split_tokens(counts[i], parts, part);
      bank.blocks[block++] = {.expert = static_cast<std::int16_t>(own_expert(i)),
                              .tokens = static_cast<std::int16_t>(range.count),
                              .expert_tokens = counts[i],
                              .row = starts[i] + range.first,
                              .progress = 0};
    }
  }
}

// Turns a bank's counters into the rows where this slice's terms go. Returns the row after the bank's last.
MOEFUSE_DEVICE int place_bank(const PlanParams& params, const BankPlan& bank, int first_row, int* counters) {
  ExpertValues counts = {};
  ExpertValues in_earlier_slices = {};
#pragma unroll
  for (int i = 0; i < kExpertsPerThread; ++i) {
    if (own_expert(i) < bank.experts) counts[i] = counters[bank.first_counter + own_expert(i)];
    if (own_expert(i) < bank.experts && params.slices > 1) {
      in_earlier_slices[i] = counters[params.counters + bank.first_counter + own_expert(i)];
    }
  }
  CountPair total{};
  int row = first_row + scan_rows(counts, total);
  ExpertValues starts;
#pragma unroll
  for (int i = 0; i < kExpertsPerThread; ++i) {
    if (own_expert(i) < bank.experts) counters[bank.first_counter + own_expert(i)] = row + in_earlier_slices[i];
    starts[i] = row - bank.first_row;
    row += counts[i];
  }
  if (blockIdx.x == 0) start_queue(bank, starts, counts, total);
  return first_row + total.first;
}

// Fills the counters with each expert's total, and those after them with its count in the slices before this one.
MOEFUSE_DEVICE void sum_slices(const PlanParams& params, int* counters) {
  for (int counter = static_cast<int>(threadIdx.x); counter < params.counters; counter += kThreads) {
    int total = 0;
    int earlier = 0;
#pragma unroll 16
    for (int slice = 0; slice < params.slices; ++slice) {
      const int count = __ldcg(params.slice_counts + (slice * params.counters) + counter);
      total += count;
      earlier += slice < static_cast<int>(blockIdx.x) ? count : 0;
    }
    counters[counter] = total;
    counters[params.counters + counter] = earlier;
  }
  __syncthreads();
}

MOEFUSE_DEVICE void place_terms(const PlanParams& params, int* next_rows) {
  for_each_term(params, [&](int term, int token, Destination to, float weight) {
    if (to.bank < 0) {
      params.terms[term] = {.row = -1, .weight = 0};
      return;
    }
    const BankPlan& bank = params.banks[to.bank];
    const bool shared = to.bank >= params.routed_banks;
    if (shared) weight = bank.shared_weights == nullptr ? 1 : bank.shared_weights[token];
    const int row = atomicAdd(next_rows + to.counter, 1);
    const bool on_input = bank.weights_on_input;
    params.row_tokens[row] = token;
    if (on_input) params.row_weights[row] = weight;
    params.terms[term] = {.row = row, .weight = (on_input ? 1 : weight) * (shared ? 1 : params.scale)};
  });
}

// Runs ahead of the plan when several blocks sort, since the workspace offers no counter that starts at zero.
__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ PlanParams params) {
  extern __shared__ int counters[];
  clear_counters(counters, params.counters);
  join_stream();
  count_terms(params, counters);
  for (int i = static_cast<int>(threadIdx.x); i < params.counters; i += kThreads) {
    params.slice_counts[(blockIdx.x * params.counters) + i] = counters[i];
  }
}

__global__ void __launch_bounds__(kThreads, 2) plan_kernel(const __grid_constant__ PlanParams params) {
  extern __shared__ int counters[];
  const int input_block = static_cast<int>(blockIdx.x) - params.slices;
  if (input_block >= 0) {
    const int rows = input_rows_per_block(params.inputs.jobs[0].cols, kThreads);
    const int first = input_block * rows;
    join_stream();
    for (int job = 0; job < params.inputs.count; ++job) {
      run_input_job(params.inputs.jobs[job], {.first = first, .count = std::min(rows, params.tokens - first)});
    }
    return;
  }

  clear_counters(counters, params.counters);
  TRACE(Tracer tr(params.banks[0].work.tune.trace, 132, 0, threadIdx.x == 511 && blockIdx.x == 0); tr(10);)
  join_stream();
  TRACE(tr(11);)
  if (params.slices == 1) {
    count_terms(params, counters);
  } else {
    sum_slices(params, counters);
  }
  TRACE(tr(12);)
  int row = 0;
  for (int bank = 0; bank < params.bank_count; ++bank) {
    row = place_bank(params, params.banks[bank], std::max(row, params.banks[bank].first_row), counters);
  }
  __syncthreads();
  TRACE(tr(13);)
  place_terms(params, counters);
  TRACE(tr(14);)
}

MOEFUSE_DEVICE TokenRange group_of(const GroupedPlanParams& params, int expert) {
  const bool padded = params.starts == nullptr;
  const int first = padded ? expert * params.capacity : std::clamp(params.starts[expert], 0, params.rows);
  return {.first = first, .count = std::clamp(params.counts[expert], 0, padded ? params.capacity : params.rows - first)};
}

// Block 0 makes the blocks. The others, gridDim.y to an expert, run the input job on live rows only.
__global__ void __launch_bounds__(kThreads, 2) grouped_plan_kernel(const __grid_constant__ GroupedPlanParams params) {
  join_stream();
  if (blockIdx.x > 0) {
    const int expert = static_cast<int>(blockIdx.x) - 1;
    const TokenRange group = group_of(params, expert);
    const int rows = input_rows_per_block(params.input.cols, kThreads);
    for (int first = static_cast<int>(blockIdx.y) * rows; first < group.count; first += static_cast<int>(gridDim.y) * rows) {
      run_input_job(params.input, {.first = group.first + first, .count = std::min(rows, group.count - first)}, expert);
    }
  } else if (blockIdx.y == 0) {
    ExpertValues starts = {};
    ExpertValues counts = {};
#pragma unroll
    for (int i = 0; i < kExpertsPerThread; ++i) {
      if (own_expert(i) >= params.bank.experts) break;
      const TokenRange group = group_of(params, own_expert(i));
      starts[i] = group.first;
      counts[i] = group.count;
    }
    CountPair total{};
    scan_rows(counts, total);
    start_queue(params.bank, starts, counts, total);
  }
}

}  // namespace

int sort_slices(int terms) {
  constexpr int kOnePass = kTermsInFlight * kThreads;
  return terms <= 2 * kOnePass ? 1 : std::min(ceil_div(terms, kOnePass), kMaxSlices);
}

void launch_plan(const PlanParams& params, Stream stream) {
  Grid grid{.blocks = static_cast<unsigned>(params.slices),
            .threads = kThreads,
            .shared_bytes = sizeof(int) * params.counters * (params.slices > 1 ? 2 : 1),
            .dependent = true};
  if (params.slices > 1) launch(count_kernel, grid, stream, params);
  if (params.inputs.count > 0) {
    grid.blocks.x += ceil_div(params.tokens, input_rows_per_block(params.inputs.jobs[0].cols, kThreads));
  }
  launch(plan_kernel, grid, stream, params);
}

void launch_grouped_plan(const GroupedPlanParams& params, Stream stream) {
  constexpr int kInputBlocks = 256;
  const int experts = params.bank.experts;
  const dim3 blocks = params.input.out == nullptr ? dim3(1) : dim3(1 + experts, ceil_div(kInputBlocks, experts));
  launch(grouped_plan_kernel, {.blocks = blocks, .threads = kThreads, .dependent = true}, stream, params);
}

}  // namespace moefuse::cuda
