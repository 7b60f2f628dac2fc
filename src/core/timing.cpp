#include "moefuse/timing.hpp"

#include <fmt/core.h>

#include <chrono>
#include <cstddef>
#include <stdexcept>

#include "cuda/gpu.hpp"

namespace moefuse {

std::vector<double> time_runs(Device device, int runs, const std::function<void(Stream)>& work) {
  if (runs < 1) throw std::invalid_argument(fmt::format("runs is {}; expected at least 1", runs));
  if (device.is_cuda()) return cuda::time_replays(device, runs, work);

  work({});
  std::vector<double> microseconds(static_cast<std::size_t>(runs));
  for (double& time : microseconds) {
    const auto start = std::chrono::steady_clock::now();
    work({});
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  return microseconds;
}

}  // namespace moefuse
