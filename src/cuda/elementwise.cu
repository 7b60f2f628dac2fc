// Runs the core's tasks on a GPU, a thread for each piece.
#include <algorithm>
#include <cstdint>

#include "core/tasks/elementwise_on.hpp"
#include "cuda/runtime.hpp"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 256;
constexpr std::int64_t kMaxBlocks = 1 << 20;

template <class Task>
struct Job {
  Task task;
  core::Range range;
};

template <class Task>
__global__ void __launch_bounds__(kThreads) run_task(const __grid_constant__ Job<Task> job) {
  const std::int64_t step = std::int64_t{gridDim.x} * kThreads;
  for (std::int64_t i = (std::int64_t{blockIdx.x} * kThreads) + threadIdx.x; i < job.range.size(); i += step) {
    const std::int64_t line = i / job.range.pieces;
    core::run_one(job.task, line / job.range.rows, line % job.range.rows, i % job.range.pieces);
  }
}

struct Blocks {
  template <class Task>
  static void run(const Task& task, core::Range range, backend::Queue queue) {
    if (range.size() == 0) return;
    const DeviceScope scope(queue.device);
    const std::int64_t blocks = std::min(formats::ceil_div<std::int64_t>(range.size(), kThreads), kMaxBlocks);
    launch(run_task<Task>, {.blocks = static_cast<unsigned>(blocks), .threads = kThreads}, queue.stream,
           Job<Task>{.task = task, .range = range});
  }
};

}  // namespace
}  // namespace moefuse::cuda

const moefuse::core::Elementwise& moefuse::core::cuda_elementwise() {
  static const ElementwiseOn<cuda::Blocks> kInstance;
  return kInstance;
}
