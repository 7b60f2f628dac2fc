// What the layer hands a back end: calls that are already validated, as plain data.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/matrix.hpp"
#include "moefuse/experts.hpp"
#include "moefuse/router.hpp"

namespace moefuse::backend {

using formats::Matrix;
using formats::Strided;

// Packed rows and workspaces start at multiples of this.
inline constexpr std::size_t kAlignment = 128;

// Rows of activations: contiguous, and each starting at a multiple of 16 bytes.
template <class Void>
struct BasicRows {
  Void* data = nullptr;
  DType dtype = DType::kBF16;
  std::int64_t stride = 0;  // in elements
};
using Rows = BasicRows<const void>;
using MutableRows = BasicRows<void>;

// Packs `up.experts` experts into consecutive rows from `packed`. Every source is on the back end's device and has
// passed find_bad_weight. Vectors run along outer_stride (experts) and row_stride (channels).
struct PackCall {
  ExpertsConfig config;
  Matrix gate;  // null data without a gate
  Matrix up;
  Matrix down;
  Strided gate_bias;
  Strided up_bias;
  Strided down_bias;
  Strided alpha;  // null: the config's
  Strided beta;
  Strided limit;
  Strided down_input_scale;
  std::byte* packed = nullptr;
  std::int64_t packed_stride = 0;
};

struct BankCall {
  ExpertsConfig config;
  const std::byte* packed = nullptr;
  std::int64_t packed_stride = 0;
  int first_expert = 0;
  const std::int32_t* expert_map = nullptr;  // an entry outside [0, experts) means "not here"
  int map_size = 0;
  bool shared = false;
  const float* shared_weights = nullptr;
};

// What a workspace's size depends on. The layer keeps `tokens` small enough for kMaxWorkspaceBytes.
struct LayerShape {
  std::array<BankCall, kMaxBanks> bank_storage;  // routed banks first; all have one `hidden` and one 16-bit type
  int bank_count = 0;
  int tokens = 0;
  int top_k = 0;

  [[nodiscard]] std::span<const BankCall> banks() const {
    return {bank_storage.data(), static_cast<std::size_t>(bank_count)};
  }
};

// At least one token. Two-axis Strided operands run along row_stride (tokens) and col_stride.
struct ForwardCall : LayerShape {
  int cols = 0;  // of x, add and out: a multiple of 8 (16 for E4M3), at most `hidden`
  Rows x;
  Strided x_scales;  // only with E4M3 x, whose scales then suit every bank's precision
  Strided ids;
  Strided weights;  // null: packed into the ids
  float scale = 1;
  Rows add;
  MutableRows out;
  std::byte* workspace = nullptr;
  int max_sms = 0;
};

// Expert e owns counts[e] rows from starts[e], or from e * capacity when `starts` is null. The back end clamps
// both to the `rows` that exist. In the second form, the scales of row (e, r) are at outer e, row r.
struct GroupedCall {
  BankCall bank;
  int rows = 0;
  int capacity = 0;
  int cols = 0;
  Rows x;
  Strided x_scales;
  const std::int32_t* starts = nullptr;
  const std::int32_t* counts = nullptr;
  MutableRows out;
  std::byte* workspace = nullptr;
  int max_sms = 0;
};

// Writes dense F32 [tokens, cols].
struct RoundCall {
  ExpertsOptions options;  // with its precision set
  Rows x;
  int tokens = 0;
  int cols = 0;
  float* out = nullptr;
};

struct LogitsCall {
  int tokens = 0;
  int experts = 0;
  int hidden = 0;
  Rows x;
  Rows weight;
  const float* bias = nullptr;
  float* logits = nullptr;
  const void* shared_gate = nullptr;  // one more weight row, optional, whose logit's sigmoid goes to...
  float* shared_weights = nullptr;    // ...this [tokens]
};

struct RouteCall {
  RouterConfig config;
  int tokens = 0;
  int experts = 0;
  Strided logits;
  const float* bias = nullptr;
  const float* expert_scale = nullptr;
  Strided hash_table;
  std::int64_t vocabulary = 0;
  Strided token_ids;  // along row_stride
  std::int32_t* ids = nullptr;
  float* weights = nullptr;
};

}  // namespace moefuse::backend
