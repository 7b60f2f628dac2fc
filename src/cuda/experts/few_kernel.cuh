// The kernel for a few routes, such as one token's. Such a call is a chain of latencies, so this one has the fewest
// links: no plan, no queue, no staging of weights and no combine. It runs twice, for gate/up and for down, and the
// second launch gets ready while the first computes.
//
// Every route is a matrix-vector product of its own. A thread block takes an even share of all their bands, and its
// warps read pieces of those straight into registers, with the codecs and the packed layout of the main kernel.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/experts/activations.cuh"
#include "cuda/experts/few_params.hpp"
#include "cuda/experts/mma.cuh"
#include "cuda/experts/quantize_rows.cuh"
#include "cuda/experts/routes.cuh"
#include "formats/strided.hpp"

namespace moefuse::cuda {

// Weights are read once, and should not push the code, the ids and the tokens out of L2.
struct ReadOnce {
  template <class T>
  static MOEFUSE_HD T at(const std::byte* array, int index) {
#ifdef __CUDA_ARCH__
    return __ldcs(reinterpret_cast<const T*>(array) + index);
#else
    return element_at<T>(array, index);
#endif
  }
};

// The routes that the bank holds, in the order of their terms.
struct LiveRoutes {
  int count;
  int tokens[kMaxFewTerms];
  const std::byte* experts[kMaxFewTerms];
  float input_weights[kMaxFewTerms];
  float output_weights[kMaxFewTerms];
  float row_scales[kMaxFewTerms];  // of the operand rows, by token for gate/up
  alignas(16) int zeros[kUnitTokenBytes / sizeof(int)];
  float scratch[kFewThreads / kWarpThreads];

  // By the first warp.
  MOEFUSE_DEVICE void find(const FewParams& params, int lane) {
    const Routing& routing = params.routing;
    const Route route = lane < routing.terms() ? find_route(routing, lane) : Route{};
    const unsigned held = __ballot_sync(kAllLanes, route.bank == params.bank);
    row_scales[lane] = 1;
    zeros[lane] = 0;
    if (lane == 0) count = __popc(held);
    if (route.bank != params.bank) return;
    const int index = __popc(held & ((1U << lane) - 1));
    tokens[index] = route.token;
    experts[index] = params.packed + (route.expert * params.packed_stride);
    input_weights[index] = routing.banks[route.bank].weights_on_input ? route.weight : 1;
    output_weights[index] = output_weight(routing, route);
  }
};

template <class Codec>
class FewRoutes {
 public:
  MOEFUSE_DEVICE FewRoutes(const FewParams& params, LiveRoutes& routes, std::byte* shared)
      : params_(params), routes_(routes), shared_(shared), down_(params.projection == kDown) {}

  // The gate/up launch lets the down launch start only once the stream's earlier work is done. That one therefore needs
  // to wait for nothing but the intermediate.
  MOEFUSE_DEVICE void run() {
    for (int i = thread(); i < params_.items_offset() / 16; i += kFewThreads) element_at<uint4>(shared_, i) = {};
    if (!down_) cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    if (thread() < kWarpThreads) routes_.find(params_, thread());
    __syncthreads();
    list_items();
    __syncthreads();

    Position at = first_piece();
    Piece piece;
    if (at.piece < params_.pieces) {
      const Source source = source_of(at);
#pragma unroll
      for (int i = 0; i < kPieceUnits; ++i) fetch(source, i, piece[i]);
    }
    if (down_) cudaGridDependencySynchronize();
    load_rows();
    __syncthreads();

    while (at.piece < params_.pieces) multiply(at, piece);
    __syncthreads();
    for (int i = thread(); i < item_count_ * kBandQuads; i += kFewThreads) finish(i / kBandQuads, i % kBandQuads);
    if (!down_) return;
    __syncthreads();
    combine();
  }

 private:
  using Loaded = decltype(Codec::load(nullptr, 0));
  static constexpr int kWarps = kFewThreads / kWarpThreads;
  static constexpr int kPieceUnits = piece_units(Codec::kUnitBytes);

  // A unit on its way from memory. A codec that leaves the reading to its decode has nothing else to do there.
  struct Unit {
    std::conditional_t<Codec::kReadsInDecode, Fragments, Loaded> weights;
    float2 scales;
  };
  using Piece = Unit[kPieceUnits];

  static MOEFUSE_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
  static MOEFUSE_DEVICE int lane() { return thread() % kWarpThreads; }

  [[nodiscard]] MOEFUSE_DEVICE BandItem& item(int index) const {
    return element_at<BandItem>(shared_ + params_.items_offset(), index);
  }
  [[nodiscard]] MOEFUSE_DEVICE float2& total(int index, int quad) const {
    return element_at<float2>(shared_ + params_.totals_offset(), (index * kBandQuads) + quad);
  }
  [[nodiscard]] MOEFUSE_DEVICE float2& piece_sum(int index, int piece, int quad) const {
    return element_at<float2>(shared_ + params_.sums_offset(), (((piece * item_count_) + index) * kBandQuads) + quad);
  }
  // Of the two rows of one of a band's quads, among the matrix's scales or biases.
  static MOEFUSE_DEVICE const float2* row_data(const std::byte* vector, int band, int quad) {
    return reinterpret_cast<const float2*>(vector) + (band * kBandQuads) + quad;
  }
  static MOEFUSE_DEVICE int channel(bool gated, int band, int quad, int half) {
    return channel_of(gated, band / kStripBands, (band % kStripBands * kBandQuads) + quad, half);
  }

  // For gate/up, a block takes any run of all routes' bands. For down, it takes the same bands of every route, so that
  // it can add them up.
  MOEFUSE_DEVICE void list_items() {
    const MatrixLayout& matrix = params_.weights;
    const unsigned bands = matrix.strips * kStripBands;
    const unsigned routes = routes_.count;
    const unsigned shared_out = down_ ? bands : bands * routes;
    first_ = static_cast<int>(shared_out * blockIdx.x / gridDim.x);
    share_ = static_cast<int>(shared_out * (blockIdx.x + 1) / gridDim.x) - first_;
    item_count_ = down_ ? share_ * routes_.count : share_;

    for (int i = thread(); i < item_count_; i += kFewThreads) {
      const unsigned position = down_ ? i : first_ + i;
      const unsigned per_route = down_ ? share_ : bands;
      const int route = static_cast<int>(position / per_route);
      const int band = static_cast<int>(position % per_route) + (down_ ? first_ : 0);
      const std::byte* expert = routes_.experts[route];
      item(i) = {
          .units = expert + matrix.units_offset + (std::int64_t{band / kStripBands} * matrix.units * Codec::kUnitBytes),
          .token = shared_address(shared_) + ((down_ ? route : routes_.tokens[route]) * params_.row_bytes),
          .route = static_cast<std::int16_t>(route),
          .band = static_cast<std::int16_t>(band)};
      prefetch_line(expert);
      prefetch_line(row_data(expert + matrix.scales_offset, band, 0));
      if (matrix.biases_offset != 0) prefetch_line(row_data(expert + matrix.biases_offset, band, 0));
    }
    if (item_count_ > 0) stride_ = {.piece = kWarps / item_count_, .item = kWarps % item_count_};
  }

  // Warps take pieces in turn, all items' first pieces first. So the four bands of a strip, in whichever blocks, move
  // along K together, through the same pages of memory.
  struct Position {
    int piece = 0;
    int item = 0;
  };

  [[nodiscard]] MOEFUSE_DEVICE Position first_piece() const {
    if (item_count_ == 0) return {.piece = params_.pieces};
    const int warp = warp_uniform(thread() / kWarpThreads);
    return {.piece = warp / item_count_, .item = warp % item_count_};
  }

  MOEFUSE_DEVICE void advance(Position& at) const {
    at = {.piece = at.piece + stride_.piece, .item = at.item + stride_.item};
    if (at.item >= item_count_) at = {.piece = at.piece + 1, .item = at.item - item_count_};
  }

  struct Source {
    const std::byte* first_unit;
    int last;  // past the end of K the last unit is read again, and multiplies zeros
    int t;
  };

  [[nodiscard]] MOEFUSE_DEVICE Source source_of(Position at) const {
    const BandItem own = item(at.item);
    const int first = at.piece * kPieceUnits;
    return {.first_unit = own.units + (first * Codec::kUnitBytes),
            .last = params_.units - first - 1,
            .t = (own.band % kStripBands * kWarpThreads) + lane()};
  }

  static MOEFUSE_DEVICE void fetch(const Source& source, int index, Unit& unit) {
    const std::byte* bytes = source.first_unit + (std::min(index, source.last) * Codec::kUnitBytes);
    if constexpr (Codec::kReadsInDecode) {
      Codec::decode(Codec::template load<ReadOnce>(bytes, source.t), unit.weights);
    } else {
      unit.weights = Codec::template load<ReadOnce>(bytes, source.t);
    }
    if constexpr (Codec::kUnitScales) unit.scales = Codec::template unit_scales<ReadOnce>(bytes, source.t);
  }

  // Into shared memory, rounded as the precision asks. Every block does that for itself.
  MOEFUSE_DEVICE void load_rows() const {
    const int rows = down_ ? routes_.count : params_.routing.tokens;
    if (item_count_ == 0) return;
    if constexpr (Codec::kRounded != Precision::kBF16) {
      if (params_.in.precision == Codec::kRounded) return quantize_rows(rows);
    }
    const unsigned chunks = params_.in.cols / 8;
#pragma unroll 2
    for (unsigned i = thread(); i < rows * chunks; i += kFewThreads) {
      const auto* from = reinterpret_cast<const uint4*>(params_.in.in + (i / chunks * params_.in.in_stride));
      element_at<uint4>(shared_ + (i / chunks * params_.row_bytes), static_cast<int>(i % chunks)) =
          __ldcg(from + (i % chunks));
    }
  }

  MOEFUSE_DEVICE void quantize_rows(int rows) const {
    QuantizeJob job = params_.in;
    job.out = shared_;
    job.scales = routes_.row_scales;
    const auto calibrated = [&](int row) {
      return down_ ? element_at<ExpertHeader>(routes_.experts[row], 0).down_input_scale : params_.nvfp4_scale;
    };
    using Block = Team<kFewThreads, kMaxFewCols>;
    RowQuantizer<Codec::kRounded, Block>::run(job, {.first = 0, .count = rows}, calibrated,
                                              {.thread = thread(), .barrier = 0, .scratch = routes_.scratch});
  }

  // Moves on to the warp's next piece. Each unit's registers are refilled as soon as they are used, so that a whole
  // piece is always in flight.
  MOEFUSE_DEVICE void multiply(Position& at, Piece& piece) const {
    const Position current = at;
    advance(at);
    const bool more = at.piece < params_.pieces;
    const Source next = source_of(at);
    const int first = current.piece * kPieceUnits;
    const std::uint32_t row = item(current.item).token + (first * kUnitTokenBytes);

    float4 sums = {};
#pragma unroll
    for (int i = 0; i < kPieceUnits; ++i) {
      const std::uint32_t token =
          first + i < params_.units ? row + (i * kUnitTokenBytes) : shared_address(routes_.zeros);
      multiply_unit(piece[i], TokenFragments(token, lane()), sums);
      if (more) fetch(next, i, piece[i]);
    }
    if (lane() % 4 == 0) piece_sum(current.item, current.piece, lane() / 4) = {sums.x, sums.z};
  }

  // With one token, scaling a partial sum takes two instructions, so MXFP4 need not fold its scales into FP8.
  static MOEFUSE_DEVICE void multiply_unit(const Unit& unit, const TokenFragments& token, float4& sums) {
    const auto add_scaled = [&](const float4& part, float2 factors) {
      sums.x = fmaf(part.x, factors.x, sums.x);
      sums.z = fmaf(part.z, factors.y, sums.z);
    };
    Fragments weights;
    if constexpr (Codec::kReadsInDecode) {
      memcpy(weights, unit.weights, sizeof(weights));
    } else if constexpr (Codec::kMaxFoldedDrop == 0) {
      Codec::decode(unit.weights, weights);
    }
    float4 part = {};
#pragma unroll
    for (int step = 0; step < kUnitSteps; ++step) {
      if constexpr (Codec::kMaxFoldedDrop > 0) {
        const float2 factors = Codec::decode_step(unit.weights, step, weights[step]);
        part = {};
        mma<Codec::kOperand>(part, weights[step], token.steps[step]);
        add_scaled(part, factors);
      } else {
        mma<Codec::kOperand>(Codec::kUnitScales ? part : sums, weights[step], token.steps[step]);
      }
    }
    if constexpr (Codec::kUnitScales) add_scaled(part, unit.scales);
  }

  // Two rows of one item: their activations go to the intermediate, their weighted outputs to the totals.
  MOEFUSE_DEVICE void finish(int index, int quad) const {
    const BandItem own = item(index);
    const MatrixLayout& matrix = params_.weights;
    const std::byte* expert = routes_.experts[own.route];
    const ExpertHeader header = element_at<ExpertHeader>(expert, 0);
    const float2 scales = *row_data(expert + matrix.scales_offset, own.band, quad);
    const float2 biases =
        matrix.biases_offset == 0 ? float2{} : *row_data(expert + matrix.biases_offset, own.band, quad);

    float2 sum = {};
#pragma unroll 4
    for (int piece = 0; piece < params_.pieces; ++piece) {
      const float2 part = piece_sum(index, piece, quad);
      sum = {sum.x + part.x, sum.y + part.y};
    }
    const float factor = down_ ? routes_.row_scales[own.route]
                               : routes_.row_scales[routes_.tokens[own.route]] * routes_.input_weights[own.route];
    const float2 values = {fmaf(sum.x * factor, scales.x, biases.x), fmaf(sum.y * factor, scales.y, biases.y)};
    if (down_) {
      total(index, quad) = values;
      return;
    }

    const int first = channel(matrix.gated, own.band, quad, 0);
    if (first >= params_.out_cols) return;
    auto* out = static_cast<std::uint16_t*>(params_.out.data) + (own.route * params_.out.stride) + first;
    with_activation(params_.activation, header, [&](auto function) {
      if constexpr (requires(float gate, float up) { function(gate, up); }) {
        *out = static_cast<std::uint16_t>(pack_pair<Codec::kRowType>(function(values.x, values.y), 0));
      } else {
        *reinterpret_cast<std::uint32_t*>(out) = pack_pair<Codec::kRowType>(function(values.x), function(values.y));
      }
    });
  }

  // A thread to each row of the block's bands, for every token.
  MOEFUSE_DEVICE void combine() const {
    for (int i = thread(); i < share_ * 2 * kBandQuads; i += kFewThreads) {
      const int band = i / (2 * kBandQuads);
      const int quad = i / 2 % kBandQuads;
      const int col = channel(false, first_ + band, quad, i % 2);
      if (col >= params_.out_cols) continue;
      for (int token = 0, route = 0; token < params_.routing.tokens; ++token) {
        const backend::Rows& add = params_.add;
        const float addend =
            add.data == nullptr ? 0 : formats::load_float(add.data, add.dtype, (token * add.stride) + col);
        float sum = 0;
        for (; route < routes_.count && routes_.tokens[route] == token; ++route) {
          const float2 values = total((route * share_) + band, quad);
          sum = fmaf(routes_.output_weights[route], i % 2 == 0 ? values.x : values.y, sum);
        }
        formats::store_float(params_.out.data, params_.out.dtype, (token * params_.out.stride) + col, sum + addend);
      }
    }
  }

  const FewParams& params_;
  LiveRoutes& routes_;
  std::byte* shared_;
  bool down_;
  int first_ = 0;  // of the bands shared out
  int share_ = 0;
  int item_count_ = 0;
  Position stride_;
};

// Two blocks fit a multiprocessor: one of each launch.
template <class Codec>
__global__ void __launch_bounds__(kFewThreads, 2) few_kernel(const __grid_constant__ FewParams params) {
  extern __shared__ __align__(16) std::byte few_bytes[];
  __shared__ LiveRoutes routes;
  FewRoutes<Codec>(params, routes, few_bytes).run();
}

}  // namespace moefuse::cuda
