// Decides whether a call suits the kernel for a few routes, and lowers it to that kernel's launches.
#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "cuda/experts/codecs/list.cuh"
#include "cuda/experts/few_kernel.cuh"
#include "cuda/experts/few_routes.hpp"
#include "cuda/experts/kernels.hpp"
#include "cuda/experts/workspace.hpp"
#include "cuda/runtime.hpp"

namespace moefuse::cuda {
namespace {

using backend::BankCall;

// Half a multiprocessor's, less the static part and some L1.
constexpr std::int64_t kMaxSharedBytes = 100 << 10;

struct Buffers {
  backend::MutableRows intermediate;  // by live route; the banks take turns with it
  backend::MutableRows sums;          // of the banks so far, when there are several

  Buffers(const backend::ForwardCall& call, Workspace& workspace) {
    for (const BankCall& bank : call.banks()) {
      intermediate.stride =
          std::max<std::int64_t>(intermediate.stride, bank.config.block_offset + bank.config.intermediate);
    }
    const int tokens = std::min(call.tokens, kMaxFewTerms);
    intermediate.data =
        workspace.take<std::uint16_t>(std::min(tokens * std::max(call.top_k, 1), kMaxFewTerms) * intermediate.stride);
    sums = {.data = workspace.take<float>(call.bank_count > 1 ? std::int64_t{tokens} * call.cols : 0),
            .dtype = DType::kF32,
            .stride = call.cols};
  }
};

backend::Rows readable(const backend::MutableRows& rows) {
  return {.data = rows.data, .dtype = rows.dtype, .stride = rows.stride};
}

// At most.
int routes_of(const backend::ForwardCall& call, const BankCall& bank) {
  return call.tokens * (bank.shared ? 1 : call.top_k);
}

// Its sums come in another order than the main kernel's, and it takes no scales with its input. It also reads an expert
// once for each route, which with several tokens costs more than it saves unless the experts are small.
bool suits(const backend::ForwardCall& call, const Routing& routing) {
  constexpr std::int64_t kMostBytes = 100'000'000;
  if (routing.terms() > kMaxFewTerms || call.x.dtype == DType::kE4M3) return false;
  return std::ranges::all_of(call.banks(), [&](const BankCall& bank) {
    return !bank.config.options.batch_invariant &&
           (call.tokens == 1 || routes_of(call, bank) * bank.packed_stride <= kMostBytes);
  });
}

// All of a launch but its output.
FewParams lower(const backend::ForwardCall& call, const Routing& routing, int index, Projection projection,
                const Buffers& buffers, int blocks) {
  const BankCall& bank = call.banks()[index];
  const ExpertsConfig& config = bank.config;
  const CodecShape& codec = kernels_for(config).shape;
  const MatrixLayout matrix = PackedLayout(config, codec).matrices[projection];
  const bool down = projection == kDown;
  const backend::Rows in = down ? readable(buffers.intermediate) : call.x;
  const int cols = down ? matrix.cols : call.cols;
  const int units = ceil_div(cols, codec.unit_cols);
  const int routes = routes_of(call, bank);
  const int bands = matrix.strips * kStripBands;
  return {.routing = routing,
          .bank = index,
          .projection = projection,
          .weights = matrix,
          .packed = bank.packed,
          .packed_stride = bank.packed_stride,
          .activation = config.options.activation.kind,
          .in = {.precision = config.precision(),
                 .power_of_two_scales = config.options.power_of_two_scales,
                 .cols = cols,
                 .in = static_cast<const std::byte*>(in.data),
                 .in_stride = in.stride * size_of(in.dtype)},
          .nvfp4_scale = config.options.input_scale,
          .units = units,
          .pieces = ceil_div(units, piece_units(codec.unit_bytes)),
          .out_cols = down ? call.cols : matrix.channels,
          .row_bytes = round_up(cols, kQuantizedRowStep) * operand_bytes(config.precision()),
          .max_rows = down ? routes : call.tokens,
          .max_items = down ? ceil_div(bands, blocks) * routes : ceil_div(bands * routes, blocks)};
}

}  // namespace

std::size_t few_routes_workspace_bytes(const backend::ForwardCall& call) {
  Workspace sizing;
  const Buffers buffers(call, sizing);
  return sizing.bytes();
}

bool run_few_routes(const backend::ForwardCall& call, const Routing& routing, int multiprocessors, Stream stream) {
  if (!suits(call, routing)) return false;

  Workspace workspace(call.workspace);
  const Buffers buffers(call, workspace);
  std::array<std::array<FewParams, 2>, kMaxBanks> launches;
  for (int bank = 0; bank < call.bank_count; ++bank) {
    auto& [gate_up, down] = launches.at(bank);
    gate_up = lower(call, routing, bank, kGateUp, buffers, multiprocessors);
    gate_up.out = buffers.intermediate;
    down = lower(call, routing, bank, kDown, buffers, multiprocessors);
    down.add = bank == 0 ? call.add : readable(buffers.sums);
    down.out = bank + 1 == call.bank_count ? call.out : buffers.sums;
    if (std::max(gate_up.in.cols, down.in.cols) > kMaxFewCols) return false;
    if (std::max(gate_up.shared_bytes(), down.shared_bytes()) > kMaxSharedBytes) return false;
  }

  for (int bank = 0; bank < call.bank_count; ++bank) {
    for (const FewParams& params : launches.at(bank)) {
      const Grid grid{.blocks = static_cast<unsigned>(multiprocessors),
                      .threads = kFewThreads,
                      .shared_bytes = static_cast<std::size_t>(params.shared_bytes()),
                      .dependent = true};
      with_codec(call.banks()[bank].config,
                 [&]<class Codec>(Codec /*codec*/) { launch(few_kernel<Codec>, grid, stream, params); });
    }
  }
  return true;
}

}  // namespace moefuse::cuda
