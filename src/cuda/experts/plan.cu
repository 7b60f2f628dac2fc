// The plan: sorts a call's routes by expert, cuts each expert's rows into blocks, and starts each bank's queue. Spare
// thread blocks of the same kernel quantize the input meanwhile.
//
// Rows of one expert come in whatever order the atomics give. No result depends on it: a token's sums are computed the
// same way in any column of any tile.
#include <algorithm>
#include <cstdint>
#include <cub/warp/warp_scan.cuh>

#include "cuda/experts/input_jobs.cuh"
#include "cuda/experts/kernels.hpp"
#include "cuda/experts/routes.cuh"
#include "cuda/runtime.hpp"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = kInputThreads;
constexpr int kWarps = kThreads / kWarpThreads;
constexpr int kMaxSlices = 64;

// The previous kernel may still be using the workspace, or writing the inputs. The next one waits for this one to
// finish before it reads anything, so it may be launched at once.
MOEFUSE_DEVICE void join_stream() {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
}

MOEFUSE_DEVICE int counter_of(const PlanParams& params, const Route& route) {
  return params.banks[route.bank].first_counter + route.expert;
}

// A thread's terms. Both passes visit them, and the first is kept in between: most threads have no other.
class OwnTerms {
 public:
  MOEFUSE_DEVICE explicit OwnTerms(const PlanParams& params)
      : params_(params), first_((static_cast<int>(blockIdx.x) * kThreads) + thread_index()) {
    if (first_ < end()) kept_ = find_route(params.routing, first_);
  }

  template <class Visit>
  MOEFUSE_DEVICE void for_each(Visit visit) const {
#pragma unroll 1
    for (int term = first_; term < end(); term += params_.slices * kThreads) {
      visit(term, term == first_ ? kept_ : find_route(params_.routing, term));
    }
  }

 private:
  [[nodiscard]] MOEFUSE_DEVICE int end() const { return params_.routing.terms(); }

  const PlanParams& params_;
  int first_;
  Route kept_;
};

MOEFUSE_DEVICE void clear_counters(int* counters, int count) {
  for (int i = thread_index(); i < count; i += kThreads) counters[i] = 0;
  __syncthreads();
}

MOEFUSE_DEVICE void count_terms(const PlanParams& params, const OwnTerms& terms, int* counters) {
  terms.for_each([&](int /*term*/, const Route& route) {
    if (route.bank >= 0) atomicAdd(counters + counter_of(params, route), 1);
  });
  __syncthreads();
}

// Lays out a bank's experts, a thread to each, kThreads at a time. Every thread of the block takes part.
class QueueBuilder {
 public:
  MOEFUSE_DEVICE explicit QueueBuilder(const BankPlan& bank) : bank_(bank) {}

  // Returns the rows of the experts before this thread's.
  MOEFUSE_DEVICE int add(int tokens) {
    __shared__ int2 warp_totals[kWarps];
    active_experts_ += __syncthreads_count(tokens > 0 ? 1 : 0);  // also: the last experts' totals have been read
    own_blocks_ = bank_.rules.blocks_for(tokens, active_experts_);

    cub::WarpScan<int>::TempStorage unused;
    int2 through{};  // rows and blocks, up to and with this thread's
    cub::WarpScan<int>(unused).InclusiveSum(tokens, through.x);
    cub::WarpScan<int>(unused).InclusiveSum(own_blocks_, through.y);
    const int warp = thread_index() / kWarpThreads;
    if (lane_index() == kWarpThreads - 1) warp_totals[warp] = through;
    __syncthreads();
    const int2 total = lane_index() < kWarps ? warp_totals[lane_index()] : int2{};

    const bool earlier = lane_index() < warp;
    const int first_row = rows_ + __reduce_add_sync(kAllLanes, earlier ? total.x : 0) + through.x - tokens;
    first_block_ = blocks_ + __reduce_add_sync(kAllLanes, earlier ? total.y : 0) + through.y - own_blocks_;
    rows_ += __reduce_add_sync(kAllLanes, total.x);
    blocks_ += __reduce_add_sync(kAllLanes, total.y);
    return first_row;
  }

  // Of the expert just added. Only overlapping groups, the caller's mistake, make more blocks than there is room for.
  MOEFUSE_DEVICE void write_blocks(int expert, TokenRange rows) const {
#pragma unroll 1
    for (int part = 0; part < std::min(own_blocks_, bank_.max_blocks - first_block_); ++part) {
      const TokenRange range =
          own_blocks_ == 1 ? TokenRange{0, rows.count} : split_tokens(rows.count, own_blocks_, part);
      bank_.blocks[first_block_ + part] = {.expert = static_cast<std::int16_t>(expert),
                                           .tokens = static_cast<std::int16_t>(range.count),
                                           .expert_tokens = rows.count,
                                           .row = rows.first + range.first,
                                           .progress = 0};
    }
  }

  // By the last thread, which is the least likely to have an expert or a term.
  MOEFUSE_DEVICE void write_queue() const {
    if (thread_index() != kThreads - 1) return;
    *bank_.queue = {.schedule = Schedule(bank_.rules, std::min(blocks_, bank_.max_blocks), rows_, active_experts_),
                    .next_ticket = 0};
  }

  [[nodiscard]] MOEFUSE_DEVICE int rows() const { return rows_; }

 private:
  const BankPlan& bank_;
  int rows_ = 0;
  int blocks_ = 0;
  int active_experts_ = 0;
  int first_block_ = 0;
  int own_blocks_ = 0;
};

// An expert's terms in all slices, and in those before this one.
MOEFUSE_DEVICE int2 sum_slices(const PlanParams& params, int counter) {
  int2 sums{};
#pragma unroll 16
  for (int slice = 0; slice < params.slices; ++slice) {
    const int count = __ldcg(params.slice_counts + (slice * params.counters) + counter);
    sums = {sums.x + count, sums.y + (slice < static_cast<int>(blockIdx.x) ? count : 0)};
  }
  return sums;
}

// Turns a bank's counters into the rows where this slice's terms go. Returns the row after the bank's last.
MOEFUSE_DEVICE int place_bank(const PlanParams& params, const BankPlan& bank, int first_row, int* counters) {
  QueueBuilder queue(bank);
#pragma unroll 1
  for (int expert = thread_index(); expert - thread_index() < bank.experts; expert += kThreads) {
    const int counter = bank.first_counter + expert;
    int2 terms{};
    if (expert < bank.experts) terms = params.slices == 1 ? int2{counters[counter], 0} : sum_slices(params, counter);
    const int row = first_row + queue.add(terms.x);
    if (expert < bank.experts) counters[counter] = row + terms.y;
    if (blockIdx.x == 0) queue.write_blocks(expert, {.first = row - bank.first_row, .count = terms.x});
  }
  if (blockIdx.x == 0) queue.write_queue();
  return first_row + queue.rows();
}

MOEFUSE_DEVICE void place_terms(const PlanParams& params, const OwnTerms& terms, int* next_rows) {
  terms.for_each([&](int term, const Route& route) {
    if (route.bank < 0) {
      params.terms[term] = {.row = -1, .weight = 0};
      return;
    }
    const int row = atomicAdd(next_rows + counter_of(params, route), 1);
    params.row_tokens[row] = route.token;
    if (params.routing.banks[route.bank].weights_on_input) params.row_weights[row] = route.weight;
    params.terms[term] = {.row = row, .weight = output_weight(params.routing, route)};
  });
}

// Runs ahead of the plan when several blocks sort, since the workspace offers no counter that starts at zero.
__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ PlanParams params) {
  extern __shared__ int counters[];
  clear_counters(counters, params.counters);
  join_stream();
  count_terms(params, OwnTerms(params), counters);
  for (int i = thread_index(); i < params.counters; i += kThreads) {
    params.slice_counts[(blockIdx.x * params.counters) + i] = counters[i];
  }
}

__global__ void __launch_bounds__(kThreads, 2) plan_kernel(const __grid_constant__ PlanParams params) {
  extern __shared__ int counters[];
  if (const int block = static_cast<int>(blockIdx.x) - params.slices; block >= 0) {
    const int first = block * params.input_rows;
    join_stream();
#pragma unroll 1
    for (int job = 0; job < params.inputs.count; ++job) {
      run_input_job(params.inputs.jobs[job],
                    {.first = first, .count = std::min(params.input_rows, params.routing.tokens - first)});
    }
    return;
  }

  clear_counters(counters, params.counters);
  join_stream();
  const OwnTerms terms(params);
  if (params.slices == 1) count_terms(params, terms, counters);
  int row = 0;
#pragma unroll 1
  for (int bank = 0; bank < params.bank_count; ++bank) {
    row = place_bank(params, params.banks[bank], std::max(row, params.banks[bank].first_row), counters);
  }
  __syncthreads();
  place_terms(params, terms, counters);
}

MOEFUSE_DEVICE TokenRange group_of(const GroupedPlanParams& params, int expert) {
  const bool padded = params.starts == nullptr;
  const int first = padded ? expert * params.capacity : std::clamp(params.starts[expert], 0, params.rows);
  return {.first = first,
          .count = std::clamp(params.counts[expert], 0, padded ? params.capacity : params.rows - first)};
}

// Block 0 makes the blocks. The others, gridDim.y to an expert, run the input job on live rows only.
__global__ void __launch_bounds__(kThreads, 2) grouped_plan_kernel(const __grid_constant__ GroupedPlanParams params) {
  join_stream();
  if (blockIdx.x > 0) {
    const int expert = static_cast<int>(blockIdx.x) - 1;
    const TokenRange group = group_of(params, expert);
    const int rows = params.input_rows;
    for (int first = static_cast<int>(blockIdx.y) * rows; first < group.count;
         first += static_cast<int>(gridDim.y) * rows) {
      run_input_job(params.input, {.first = group.first + first, .count = std::min(rows, group.count - first)}, expert);
    }
  } else if (blockIdx.y == 0) {
    QueueBuilder queue(params.bank);
    for (int expert = thread_index(); expert - thread_index() < params.bank.experts; expert += kThreads) {
      const TokenRange group = expert < params.bank.experts ? group_of(params, expert) : TokenRange{};
      queue.add(group.count);
      queue.write_blocks(expert, group);
    }
    queue.write_queue();
  }
}

}  // namespace

// A second term a thread costs less than the count kernel.
int sort_slices(int terms) { return terms <= 2 * kThreads ? 1 : std::min(ceil_div(terms, kThreads), kMaxSlices); }

void launch_plan(PlanParams params, Stream stream) {
  Grid grid{.blocks = static_cast<unsigned>(params.slices),
            .threads = kThreads,
            .shared_bytes = sizeof(int) * params.counters,
            .dependent = true};
  if (params.slices > 1) launch(count_kernel, grid, stream, params);
  if (params.inputs.count > 0) {
    params.input_rows = input_rows_per_block(params.inputs.jobs[0].cols, params.routing.tokens);
    grid.blocks.x += ceil_div(params.routing.tokens, params.input_rows);
  }
  launch(plan_kernel, grid, stream, params);
}

void launch_grouped_plan(GroupedPlanParams params, Stream stream) {
  constexpr int kInputBlocks = 256;
  dim3 blocks;
  if (params.input.out != nullptr) {
    params.input_rows = input_rows_per_block(params.input.cols, params.rows);
    blocks = dim3(1 + params.bank.experts, ceil_div(kInputBlocks, params.bank.experts));
  }
  launch(grouped_plan_kernel, {.blocks = blocks, .threads = kThreads, .dependent = true}, stream, params);
}

}  // namespace moefuse::cuda
