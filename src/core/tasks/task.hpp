// A task is a struct that is called once for each (outer, row, piece) of a Range, in any order and on any device.
#pragma once

#include <atomic>
#include <cstdint>
#include <type_traits>

#include "core/elementwise.hpp"
#include "formats/floats.hpp"

namespace moefuse::core {

struct Range {
  std::int64_t outer = 1;
  std::int64_t rows = 1;
  std::int64_t pieces = 1;

  [[nodiscard]] MOEFUSE_HD std::int64_t size() const { return outer * rows * pieces; }
};

// A task on a Matrix takes its indices as ints.
template <class Task>
MOEFUSE_HD void run_one(const Task& task, std::int64_t outer, std::int64_t row, std::int64_t piece) {
  if constexpr (std::is_same_v<decltype(&Task::operator()), void (Task::*)(int, int, int) const>) {
    task(static_cast<int>(outer), static_cast<int>(row), static_cast<int>(piece));
  } else {
    task(outer, row, piece);
  }
}

// Raises a float that is not negative; such floats order as their bits do.
MOEFUSE_HD void raise_to(float* target, float value) {
#ifdef __CUDA_ARCH__
  if (value > __ldcg(target)) atomicMax(reinterpret_cast<std::uint32_t*>(target), formats::bits_of(value));
#else
  const std::atomic_ref<float> shared(*target);
  float seen = shared.load(std::memory_order_relaxed);
  while (value > seen && !shared.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
#endif
}

MOEFUSE_HD void report(FaultWord* target, const formats::Matrix& m, int expert, int row, int col, Fault fault) {
  const std::int64_t index = (((std::int64_t{expert} * m.rows) + row) * m.cols) + col;
  const FaultWord word = (static_cast<FaultWord>(index) * kFaultKinds) + static_cast<FaultWord>(fault);
#ifdef __CUDA_ARCH__
  atomicMin(target, word);
#else
  const std::atomic_ref<FaultWord> shared(*target);
  FaultWord seen = shared.load(std::memory_order_relaxed);
  while (word < seen && !shared.compare_exchange_weak(seen, word, std::memory_order_relaxed)) {
  }
#endif
}

}  // namespace moefuse::core
