// What the examples share: random inputs, a timer, and a check against the float64 oracle.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <initializer_list>
#include <vector>

#include "moefuse/experts.hpp"
#include "moefuse/random.hpp"
#include "moefuse/timing.hpp"
#include "reference/reference.hpp"

namespace example {

using namespace moefuse;

// Makes normal random tensors on one device, each from a seed of its own.
class Random {
 public:
  explicit Random(Device device) : device_(device) {}

  Tensor tensor(DType dtype, std::initializer_list<std::int64_t> shape, float deviation = 1) {
    Tensor tensor(dtype, shape, device_);
    fill_normal(tensor, ++seed_, deviation);
    return tensor;
  }

  // [experts, rows, cols], such that a product's result is `gain` times the size of its input.
  QuantizedTensor weights(Format format, int experts, int rows, int cols, float gain = 1) {
    return quantize(tensor(DType::kBF16, {experts, rows, cols}, gain / std::sqrt(static_cast<float>(cols))), format);
  }

 private:
  Device device_;
  std::uint64_t seed_ = 0;
};

// The matrices of some gated experts, as a checkpoint would hold them.
struct RandomExperts {
  QuantizedTensor gate;
  QuantizedTensor up;
  QuantizedTensor down;

  RandomExperts(Random& random, Format format, int experts, int hidden, int intermediate, float gain = 1)
      : gate(random.weights(format, experts, intermediate, hidden, gain)),
        up(random.weights(format, experts, intermediate, hidden, gain)),
        down(random.weights(format, experts, hidden, intermediate)) {}

  [[nodiscard]] ExpertWeights view() const { return {.gate = gate, .up = up, .down = down}; }
};

// Room for a router's choices.
struct RouteBuffers {
  Tensor ids;
  Tensor weights;

  RouteBuffers(int tokens, int top_k, Device device)
      : ids(DType::kI32, {tokens, top_k}, device), weights(DType::kF32, {tokens, top_k}, device) {}
};

inline Tensor bytes(std::size_t count, Device device) {
  return {DType::kU8, {static_cast<std::int64_t>(count)}, device};
}

// On a GPU this replays a CUDA graph of `work`.
inline double median_microseconds(Device device, const std::function<void(Stream)>& work) {
  std::vector<double> times = time_runs(device, device.is_cuda() ? 15 : 1, work);
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

// Prints a line about `out`, and says whether its sampled rows meet the numerical contract.
inline bool report(const Tensor& out, const reference::Sample& sample, const reference::Expected& expected,
                   Precision precision, double microseconds) {
  const auto result = reference::compare(reference::read(out, sample), expected, reference::bounds(precision));
  std::printf("  %5d tokens  %9.1f us  relative L2 error %.4f  %s\n", static_cast<int>(out.view().shape[0]),
              microseconds, result.whole, result.passed ? "ok" : "WRONG");
  return result.passed;
}

// Returns the exit status of main.
inline int on_every_device(bool (*run)(Device)) {
  bool passed = true;
  for (const Device device : available_devices()) {
    std::printf("%s, %s\n", device_name(device).c_str(), device.is_cuda() ? "at full size" : "scaled down");
    passed = run(device) && passed;
  }
  return passed ? 0 : 1;
}

}  // namespace example
