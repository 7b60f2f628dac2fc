#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/weights.hpp"
#include "cuda/round_trip.hpp"
#include "formats/list.hpp"
#include "moefuse/experts.hpp"
#include "moefuse/random.hpp"
#include "support/device_test.hpp"
#include "support/tensors.hpp"

namespace moefuse::test {
namespace {

TEST(Codecs, DecodeUndoesEncodeExactly) {
  // Neither size fills its last strip or unit, and the groups' scales differ.
  const Tensor floats(DType::kF32, {1, 200, 288});
  fill_normal(floats, 1, 0.1F);
  const auto values = floats.values<float>();
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::ldexp(values[i], static_cast<int>(i / 32 % 7));

  for (const Format format : formats::kFormats) {
    SCOPED_TRACE(to_string(format));
    const QuantizedTensor weights = quantize(floats, format);
    const Tensor expected = dequantize(weights);
    const auto results = round_trips(core::describe(weights, "weights"));
    EXPECT_FALSE(results.empty());
    for (const std::vector<float>& decoded : results) {
      EXPECT_TRUE(std::ranges::equal(decoded, expected.values<float>()));
    }
  }
}

MOEFUSE_GPU_SUITE(GpuPacking);

TEST_P(GpuPacking, LeavesNoByteAsItWas) {
  // In FP8, the down matrix of this size ends in the middle of a cache line.
  const Tensor floats(DType::kF32, {2, 128, 128});
  fill_normal(floats, 1, 0.1F);
  for (const Format format : formats::kFormats) {
    const QuantizedTensor matrix = quantize(floats, format);
    const ExpertWeights weights{.gate = matrix, .up = matrix, .down = matrix};
    const ExpertsConfig config = ExpertsConfig::of(weights, {});
    const Shape shape = {config.experts, static_cast<std::int64_t>(packed_bytes(config, device()))};
    const Tensor over_zeros = copy_to(zeros(DType::kU8, shape), device());
    const Tensor over_poison = poisoned(DType::kU8, shape, device());
    Experts(config, over_zeros.view()).load(0, weights);
    Experts(config, over_poison.view()).load(0, weights);
    EXPECT_TRUE(same_bits(over_poison, over_zeros)) << to_string(format);
  }
}

}  // namespace
}  // namespace moefuse::test
