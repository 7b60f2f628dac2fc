// Brings the input into the operand type of each bank that needs it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/experts/quantize_rows.cuh"
#include "formats/strided.hpp"

namespace moefuse::cuda {

inline constexpr int kInputThreads = 512;
using InputTeam = Team<kInputThreads, kMaxWidth>;

// MXFP8 values times their scales are exact in BF16.
MOEFUSE_DEVICE void widen_mxfp8(const InputJob& job, TokenRange rows, int expert) {
  const int chunks = job.cols / Chunk::kValues;
  for (int i = static_cast<int>(threadIdx.x); i < rows.count * chunks; i += kInputThreads) {
    const int row = rows.first + (i / chunks);
    const int index = i % chunks;
    const uint4 codes = reinterpret_cast<const uint4*>(job.in + (row * job.in_stride))[index];
    const std::uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    const float scale = formats::load_float(job.given_scales, expert, row, index / 2);
    float values[Chunk::kValues];
#pragma unroll
    for (int n = 0; n < Chunk::kValues; ++n) values[n] = formats::e4m3_to_float(words[n / 4] >> (n % 4 * 8)) * scale;
    store_bf16_chunk(job, row, index, values);
  }
}

// Every thread of the block takes part.
MOEFUSE_DEVICE void run_input_job(const InputJob& job, TokenRange rows, int expert = 0) {
  __shared__ float scratch[kInputThreads / kWarpThreads];
  const InputTeam team{.thread = static_cast<int>(threadIdx.x), .barrier = 0, .scratch = scratch};
  const auto calibrated = [&](int /*row*/) { return job.nvfp4_scale; };
  if (job.given_scales.data != nullptr) {
    widen_mxfp8(job, rows, expert);
  } else if (job.precision == Precision::kFP8) {
    RowQuantizer<Precision::kFP8, InputTeam>::run(job, rows, calibrated, team);
  } else if (job.precision == Precision::kMXFP8) {
    RowQuantizer<Precision::kMXFP8, InputTeam>::run(job, rows, calibrated, team);
  } else {
    RowQuantizer<Precision::kNVFP4, InputTeam>::run(job, rows, calibrated, team);
  }
}

// As many rows as a thread block holds at once, or fewer if that would leave multiprocessors idle.
inline int input_rows_per_block(int cols, int rows) {
  constexpr int kFewBlocks = 128;
  return std::min(static_cast<int>(std::bit_floor(static_cast<unsigned>(kMaxWidth / cols))),
                  ceil_div(rows, kFewBlocks));
}

}  // namespace moefuse::cuda
