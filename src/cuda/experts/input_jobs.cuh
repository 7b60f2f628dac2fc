// Brings the input into the operand type of each bank that needs it.
#pragma once

#include <algorithm>

#include "cuda/experts/quantize_rows.cuh"
#include "formats/strided.hpp"

namespace moefuse::cuda {

// MXFP8 values times their scales are exact in BF16.
MOEFUSE_DEVICE void widen_mxfp8(const InputJob& job, TokenRange rows, int expert, Team team) {
  const int chunks = job.cols / Chunk::kValues;
  const int per_row = round_up(job.cols, kFp8Group) / Chunk::kValues;
  for (int i = team.thread; i < rows.count * chunks; i += team.threads) {
    const int row = rows.first + (i / chunks);
    const int index = i % chunks;
    const uint4 codes = reinterpret_cast<const uint4*>(job.in + (row * job.in_stride))[index];
    const std::uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    const float scale = formats::load_float(job.given_scales, expert, row, index / 2);
    float values[Chunk::kValues];
#pragma unroll
    for (int n = 0; n < Chunk::kValues; ++n) values[n] = formats::e4m3_to_float(words[n / 4] >> (n % 4 * 8)) * scale;
    store_bf16_chunk(job, (std::int64_t{row} * per_row) + index, values);
  }
}

// Every thread of the block takes part.
MOEFUSE_DEVICE void run_input_job(const InputJob& job, TokenRange rows, int expert = 0) {
  const Team team{.thread = static_cast<int>(threadIdx.x), .threads = static_cast<int>(blockDim.x), .barrier = 0};
  if (job.given_scales.data != nullptr) {
    widen_mxfp8(job, rows, expert, team);
  } else if (job.precision == Precision::kFP8) {
    quantize_rows<Precision::kFP8, 2>(job, rows, 0, team);
  } else if (job.precision == Precision::kMXFP8) {
    quantize_rows<Precision::kMXFP8, 1>(job, rows, 0, team);
  } else {
    quantize_rows<Precision::kNVFP4, 1>(job, rows, job.nvfp4_scale, team);
  }
}

// The rows that keep `threads` threads busy for one pass of the loop above.
MOEFUSE_HD int input_rows_per_block(int cols, int threads) {
  return std::max(1, 2 * threads * Chunk::kValues / round_up(cols, kFp8Group));
}

}  // namespace moefuse::cuda
