// Weights in the layouts that checkpoints store them in, and conversion to and from floats.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <utility>

#include "moefuse/tensor.hpp"

namespace moefuse {

enum class Format : std::uint8_t { kBF16, kF16, kFP8, kMXFP4, kNVFP4, kNF3 };

Format parse_format(std::string_view name);
std::string_view to_string(Format format);
// Storage per weight, group scales included.
double bits_per_weight(Format format);

// The weights that share one FP8 scale.
struct BlockShape {
  int rows = 128;
  int cols = 128;  // 0: the whole row

  static constexpr BlockShape per_channel() { return {.rows = 1, .cols = 0}; }
  friend constexpr bool operator==(BlockShape, BlockShape) = default;
};

enum class ScaleLayout : std::uint8_t {
  kPlain,
  kSwizzled128x4,  // Blackwell's: each expert's scales padded to [128 m, 4 n] and tiled
};

// Where a slice lies in the matrix that its scales describe: its weight (n, k) is that matrix's
// (row + n * row_step, col + k). So a shard may start in the middle of a scale block.
struct Origin {
  int row = 0;
  int col = 0;
  int row_step = 1;
};

// E matrices of [N, K] weights, quantized along K, as views of any strides.
//
//   format     data                                  scales
//   bf16, f16  [E, N, K] of that type                none
//   fp8        E4M3 [E, N, K]                        F32, BF16, F16 or E8M0, one per block
//   mxfp4      U8 [E, N, K/2]                        E8M0 [E, N, K/32]
//   nvfp4      U8 [E, N, K/2]                        E4M3 [E, N, K/16], and global_scale
//   nf3        U8 [E, N, 3K/8], or codes [E, N, K]   E4M3 (or floats that E4M3 holds) [E, N, K/32]
//
// U8 may stand in for a one-byte type that the format implies. Swizzled scales are [E, 128 m, 4 n], dense in each
// expert.
struct Quantized {
  Format format = Format::kBF16;
  TensorView data;
  TensorView scales;
  TensorView global_scale;  // F32 [E], multiplied
  BlockShape block;         // FP8 only
  ScaleLayout scale_layout = ScaleLayout::kPlain;
  bool unpacked_codes = false;  // NF3 only: one code a byte
  Origin origin;

  // Unquantized BF16 or F16 weights.
  static Quantized plain(const TensorView& weights);

  [[nodiscard]] std::int64_t experts() const { return data.shape[0]; }
  [[nodiscard]] std::int64_t rows() const { return data.shape[1]; }
  [[nodiscard]] std::int64_t cols() const;

  // Slices copy nothing. They narrow plain scales to those in use, and `origin` then counts from the first of these.
  [[nodiscard]] Quantized slice_experts(std::int64_t first, std::int64_t count) const;
  [[nodiscard]] Quantized slice_rows(std::int64_t first, std::int64_t count, int step = 1) const;
  // Both bounds must be multiples of 8 and of the format's group. FP8 blocks may be cut.
  [[nodiscard]] Quantized slice_cols(std::int64_t first, std::int64_t count) const;
};

enum class GateUpOrder : std::uint8_t { kGateFirst, kUpFirst, kInterleaved };

// The gate and up halves of a fused [E, 2I, H] weight, or of its [E, 2I] bias. Nothing is copied.
std::pair<Quantized, Quantized> split_gate_up(const Quantized& fused, GateUpOrder order);
std::pair<TensorView, TensorView> split_gate_up(const TensorView& fused_bias, GateUpOrder order);

// A Quantized that owns its memory.
struct QuantizedTensor {
  Format format = Format::kBF16;
  Tensor data;
  Tensor scales;
  Tensor global_scale;
  BlockShape block;

  [[nodiscard]] Quantized view() const;
  operator Quantized() const { return view(); }  // NOLINT(google-explicit-constructor): as string to string_view
};

struct QuantizeOptions {
  BlockShape block;  // FP8 only
  Stream stream;
  // Makes the result's tensors, for callers with an allocator of their own. Empty: Tensor's constructor.
  std::function<Tensor(DType, std::span<const std::int64_t>, Device)> allocate;
};

// Quantizes F32, BF16 or F16 weights [E, N, K] on their device. Every device gives the same bits.
// K is a multiple of 8 and of the format's group. A weight that is not finite, or too large for the format, is refused.
QuantizedTensor quantize(const TensorView& weights, Format format, const QuantizeOptions& options = {});

// F32 [E, N, K], on the weights' device.
Tensor dequantize(const Quantized& weights, Stream stream = {});
// The same into the caller's dense tensor. On a GPU the work is only queued on `stream`.
void dequantize(const Quantized& weights, const MutableView& out, Stream stream = {});

}  // namespace moefuse
