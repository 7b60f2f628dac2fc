// Chooses a bank's codec, and packs its weights with it.
#include <cstddef>
#include <cstdint>

#include "cuda/experts/codecs/list.cuh"
#include "cuda/experts/kernels.hpp"
#include "cuda/experts/pack_kernel.cuh"
#include "cuda/runtime.hpp"

namespace moefuse::cuda {
namespace {

__global__ void write_headers(const __grid_constant__ backend::PackCall call) {
  const int expert = static_cast<int>(blockIdx.x);
  const auto own_or = [&](const Strided& values, float otherwise) {
    return values.data == nullptr ? otherwise : formats::load_float(values, expert);
  };
  const Activation& activation = call.config.options.activation;
  element_at<ExpertHeader>(call.packed + (expert * call.packed_stride), 0) = {
      .alpha = own_or(call.alpha, activation.alpha),
      .beta = own_or(call.beta, activation.beta),
      .limit = own_or(call.limit, activation.limit),
      .down_input_scale = own_or(call.down_input_scale, 0),
      .unfoldable = {}};
}

// Equal weights give equal rows, down to the padding in the header's cache line and in each matrix's last.
void clear_padding(const backend::PackCall& call, const PackedLayout& layout, const CodecShape& codec, Stream stream) {
  const auto clear_line_of = [&](std::int64_t byte) {
    std::byte* line = call.packed + (byte / backend::kAlignment * backend::kAlignment);
    check(cudaMemset2DAsync(line, call.packed_stride, 0, backend::kAlignment, call.up.experts, native(stream)),
          "pack weights");
  };
  clear_line_of(0);
  for (const MatrixLayout& matrix : layout.matrices) {
    clear_line_of(matrix.units_offset + (std::int64_t{matrix.strips} * matrix.units * codec.unit_bytes) - 1);
  }
}

}  // namespace

const BankKernels& kernels_for(const ExpertsConfig& config) {
  return with_codec(config, []<class Codec>(Codec /*codec*/) -> const BankKernels& { return kernels_of<Codec>(); });
}

void launch_pack(const backend::PackCall& call, Stream stream) {
  const BankKernels& kernels = kernels_for(call.config);
  const PackedLayout layout(call.config, kernels.shape);
  const auto experts = static_cast<unsigned>(call.up.experts);

  clear_padding(call, layout, kernels.shape, stream);
  launch(write_headers, {.blocks = experts, .threads = 1}, stream, call);

  const bool gated = layout.matrices[kGateUp].gated;
  const PackParams matrices[] = {{.layout = layout.matrices[kGateUp],
                                  .projection = kGateUp,
                                  .sources = {gated ? call.gate : call.up, call.up},
                                  .biases = {gated ? call.gate_bias : call.up_bias, call.up_bias},
                                  .padding_rows = call.config.block_offset},
                                 {.layout = layout.matrices[kDown],
                                  .projection = kDown,
                                  .sources = {call.down, call.down},
                                  .biases = {call.down_bias, call.down_bias},
                                  .padding_cols = call.config.block_offset}};
  for (PackParams params : matrices) {
    params.packed = call.packed;
    params.packed_stride = call.packed_stride;
    const dim3 blocks(params.layout.strips, experts);
    launch(kernels.pack, {.blocks = blocks, .threads = kPackThreads}, stream, params);
  }
}

}  // namespace moefuse::cuda
