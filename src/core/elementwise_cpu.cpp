#include <algorithm>
#include <cstdint>

#include "core/elementwise.hpp"
#include "core/tasks/elementwise_on.hpp"

namespace moefuse::core {
namespace {

struct Threads {
  // Long rows are cut into stretches, so that even one row keeps all threads busy.
  static constexpr std::int64_t kStretch = 4096;

  template <class Task>
  static void run(const Task& task, Range range, backend::Queue /*queue*/) {
    const std::int64_t per_row = formats::ceil_div(range.pieces, kStretch);
    const std::int64_t stretches = range.outer * range.rows * per_row;
    // Each thread's own copy of the task cannot alias what it writes, so its fields stay in registers.
#pragma omp parallel for schedule(static) firstprivate(task) if (range.size() > 4 * kStretch)
    for (std::int64_t stretch = 0; stretch < stretches; ++stretch) {
      const std::int64_t outer = stretch / per_row / range.rows;
      const std::int64_t row = stretch / per_row % range.rows;
      const std::int64_t first = stretch % per_row * kStretch;
      const std::int64_t last = std::min(first + kStretch, range.pieces);
      for (std::int64_t piece = first; piece < last; ++piece) run_one(task, outer, row, piece);
    }
  }
};

}  // namespace

const Elementwise& cpu_elementwise() {
  static const ElementwiseOn<Threads> kInstance;
  return kInstance;
}

}  // namespace moefuse::core
