// round_activations: the input job of a forward call, with its operands multiplied out.
#include <cstddef>
#include <cstdint>

#include "cuda/experts/input_jobs.cuh"
#include "cuda/experts/kernels.hpp"
#include "cuda/experts/workspace.hpp"
#include "cuda/runtime.hpp"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = kInputThreads;

struct RoundParams {
  InputJob job;
  float* out;
};

__global__ void __launch_bounds__(kThreads) round_kernel(const __grid_constant__ RoundParams params) {
  const InputJob& job = params.job;
  const std::int64_t row = blockIdx.x;
  run_input_job(job, {.first = static_cast<int>(row), .count = 1});
  __syncthreads();
  const bool fp8 = job.precision == Precision::kFP8;
  for (int col = static_cast<int>(threadIdx.x); col < job.cols; col += kThreads) {
    const std::int64_t position = (row * round_up(job.cols, kQuantizedRowStep)) + col;
    const float scale = job.precision == Precision::kMXFP8 ? 1 : job.scales[row];
    params.out[(row * job.cols) + col] =
        formats::load_float(job.out, fp8 ? DType::kE4M3 : DType::kBF16, position) * scale;
  }
}

}  // namespace

void launch_round(const backend::RoundCall& call, backend::Queue queue) {
  const auto job_in = [&](Workspace& workspace) {
    return input_job(call.options, *call.options.precision, call.x, {}, call.tokens, call.cols, workspace);
  };
  Workspace sizing;
  job_in(sizing);
  const Tensor memory(DType::kU8, {static_cast<std::int64_t>(sizing.bytes())}, queue.device);
  Workspace workspace(static_cast<std::byte*>(memory.view().data));
  launch(round_kernel, {.blocks = static_cast<unsigned>(call.tokens), .threads = kThreads}, queue.stream,
         RoundParams{.job = job_in(workspace), .out = call.out});
  synchronize(queue.device, queue.stream);  // before the memory goes
}

}  // namespace moefuse::cuda
