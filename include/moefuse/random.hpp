// Random tensors for demonstrations, benchmarks and tests.
#pragma once

#include <cstdint>

#include "moefuse/tensor.hpp"

namespace moefuse {

// Fills a dense F32, BF16 or F16 tensor with normal values of mean 0. An element depends only on the seed and its
// index, and devices agree to within rounding. On a GPU the work is queued on `stream`.
void fill_normal(const MutableView& tensor, std::uint64_t seed, float deviation = 1, Stream stream = {});

}  // namespace moefuse
