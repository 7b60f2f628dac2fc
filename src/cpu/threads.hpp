// Loops over OpenMP's threads. Items never share an output, so who runs which changes no bit.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

namespace moefuse::cpu {

class Threads {
 public:
  // For a job that takes about `weights` multiplications or copies. A `cap` of 0 allows every thread.
  Threads(std::int64_t weights, int cap) {
    // One thread or all, never some: OpenMP ends the threads that a smaller team leaves idle.
    if (weights >= kWorthWaking) count_ = cap > 0 ? std::min(cap, omp_get_max_threads()) : omp_get_max_threads();
  }

  // Calls body(i) for each i in [0, items), and returns when all are done.
  template <class Body>
  void for_each(std::int64_t items, const Body& body) const {
    if (count_ == 1 || items <= 1) {
      for (std::int64_t i = 0; i < items; ++i) body(i);
      return;
    }
    // Runs of neighbours keep each thread's reads sequential; several runs a thread even out unequal items.
    const std::int64_t run = std::clamp<std::int64_t>(items / (count_ * kRunsPerThread), 1, kLongestRun);
#pragma omp parallel for num_threads(count_) schedule(dynamic, run)
    for (std::int64_t i = 0; i < items; ++i) body(i);
  }

 private:
  static constexpr std::int64_t kWorthWaking = std::int64_t{1} << 21;
  static constexpr std::int64_t kRunsPerThread = 32;
  static constexpr std::int64_t kLongestRun = 32;

  int count_ = 1;
};

}  // namespace moefuse::cpu
