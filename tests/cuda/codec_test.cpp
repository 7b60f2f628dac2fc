#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "core/weights.hpp"
#include "cuda/round_trip.hpp"
#include "formats/list.hpp"
#include "moefuse/random.hpp"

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
    for (const std::vector<float>& decoded : results)
      EXPECT_TRUE(std::ranges::equal(decoded, expected.values<float>()));
  }
}

}  // namespace
}  // namespace moefuse::test
