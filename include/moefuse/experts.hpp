// A bank of experts, and the calls that run one or several banks on routed tokens.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "moefuse/activation.hpp"
#include "moefuse/quantized.hpp"
#include "moefuse/tensor.hpp"

namespace moefuse {

inline constexpr int kMaxExperts = 2048;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxWidth = 32768;  // of H and I
inline constexpr int kMaxBanks = 4;
// A call that would need more workspace than this works through its tokens in chunks.
inline constexpr std::size_t kMaxWorkspaceBytes = std::size_t{2} << 30;

// The type of the activations that enter both matrix products.
enum class Precision : std::uint8_t { kBF16, kF16, kFP8, kMXFP8, kNVFP4 };

Precision parse_precision(std::string_view name);
std::string_view to_string(Precision precision);
Precision default_precision(Format format);

struct ExpertsOptions {
  Activation activation;
  std::optional<Precision> precision;  // unset: the format's default
  bool power_of_two_scales = false;    // precision fp8: round the activations' scales up, as DeepSeek-V4 does
  float input_scale = 0;               // precision nvfp4: the input's calibrated global scale; 0 finds one per token
  bool weights_on_input = false;       // routing weights scale an expert's input, not its output
  bool batch_invariant = false;        // a token's bits do not depend on the rest of the batch
};

// The weights of one or more experts, as checkpoints store them. All but `up` and `down` are optional.
struct ExpertWeights {
  std::optional<Quantized> gate;  // [E, I, H]
  Quantized up;                   // [E, I, H]
  Quantized down;                 // [E, H, I]
  TensorView gate_bias;           // F32, BF16 or F16 [E, I]
  TensorView up_bias;             // [E, I]
  TensorView down_bias;           // [E, H]
  TensorView alpha;               // F32 [E]: each expert's own activation parameters
  TensorView beta;
  TensorView limit;
  TensorView down_input_scale;  // F32 [E], precision nvfp4: calibrated; absent or 0 finds one per token

  [[nodiscard]] ExpertWeights slice_experts(std::int64_t first, std::int64_t count) const;
};

// All that decides a bank's packed size and its arithmetic.
struct ExpertsConfig {
  Format format = Format::kBF16;
  int experts = 0;
  int hidden = 0;
  int intermediate = 0;
  bool has_bias = false;
  BlockShape block;      // FP8 only
  int block_offset = 0;  // FP8 only: how far into a scale block a shard of the intermediate dimension starts
  ExpertsOptions options;

  static ExpertsConfig of(const ExpertWeights& weights, const ExpertsOptions& options = {});
  [[nodiscard]] Precision precision() const { return options.precision.value_or(default_precision(format)); }
};

// Why a bank cannot be built, or nothing if it can. The answer is the same on every device.
std::optional<std::string> why_unsupported(const ExpertsConfig& config);

// The size of one expert's packed row.
std::size_t packed_bytes(const ExpertsConfig& config, Device device);

// Tokens [T, H] with contiguous rows: BF16 (F16 for an f16 bank), or E4M3 with scales. H may fall short of the
// bank's, when the weights are zero-padded.
struct Input {
  TensorView values;
  TensorView scales;  // any strides: F32 [T, H/128] for precision fp8, E8M0 [T, H/32] for mxfp8
};

// Each token's experts. An id that no bank holds counts for nothing, and duplicates add up.
struct Routes {
  TensorView ids;      // I32 or I64 [T, k]
  TensorView weights;  // F32, BF16 or F16 [T, k]. Absent: the ids are I32 (id << 16) | BF16 bits of the weight.
};

// Which ids a bank holds: first_expert and those after it, or what a map says.
struct Placement {
  int first_expert = 0;
  TensorView expert_map;  // I32 [ids]: an id's expert in the bank, or -1
};

struct Launch {
  MutableView workspace;  // dense U8, with any contents. Absent: the call allocates its own.
  Stream stream;
  int max_sms = 0;  // GPU multiprocessors (CPU threads) that the matrix products may hold; 0 is all
};

// out = scale * (routed experts) + shared experts + add, summed in FP32.
struct ForwardOptions {
  float scale = 1;
  TensorView add;  // BF16, F16 or F32 [T, H]
  Launch launch;
};

// Rows that are already sorted by expert, as an all-to-all dispatch delivers them.
struct Groups {
  TensorView starts;  // I32 [E]: each expert's first row
  TensorView counts;  // I32 [E]
};

// Experts of one format and width, packed for one device. Copies share the packed weights.
// Calls are thread-safe; each concurrent call needs a workspace of its own.
class Experts {
 public:
  // Packs `weights` on their device.
  explicit Experts(const ExpertWeights& weights, const ExpertsOptions& options = {}, Stream stream = {});
  // Allocates a bank for load() to fill.
  Experts(const ExpertsConfig& config, Device device);
  // Uses the caller's U8 [E, packed_bytes] as it is, whether already packed or for load() to fill.
  Experts(const ExpertsConfig& config, const MutableView& packed);

  // Packs `weights`, from any device, over the experts from `first_expert` on, and waits for that.
  // Weights that are refused leave the bank as it was.
  void load(int first_expert, const ExpertWeights& weights, Stream stream = {});

  [[nodiscard]] const ExpertsConfig& config() const { return config_; }
  [[nodiscard]] Device device() const { return packed_.device; }
  // U8 [E, bytes]: all that belongs to expert e is in row e. Not a file format.
  [[nodiscard]] const MutableView& packed() const { return packed_; }

  // A function of the shapes alone, which never shrinks as `tokens` grows.
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t tokens, int top_k) const;

  // `out` is [T, H], in the bank's 16-bit type or F32. It may be exactly `x` or `add`, and overlaps nothing else.
  // Given a workspace, the call neither allocates nor synchronizes, and can be captured in a CUDA graph.
  void forward(const Input& x, const Routes& routes, const MutableView& out, const ForwardOptions& options = {},
               const Placement& placement = {}) const;

  [[nodiscard]] std::size_t grouped_workspace_bytes(std::int64_t rows) const;

  // Runs each expert on its own rows of `x`, unweighted. Other rows are neither read nor written.
  // `x` and `out` are [R, H], or [E, capacity, H] with `starts` absent. `out` is in the bank's 16-bit type,
  // and may be exactly `x`.
  void forward_grouped(const Input& x, const Groups& groups, const MutableView& out, const Launch& launch = {}) const;

 private:
  ExpertsConfig config_;
  Tensor storage_;  // absent when the caller owns the memory
  MutableView packed_;
};

// One bank's part in a layer.
struct Bank {
  Experts experts;
  Placement placement;
  bool shared = false;        // a bank of one expert that every token goes through, whatever its routes
  TensorView shared_weights;  // F32 [T]: its weight for each token; absent is 1
};

// Runs several banks as one layer, with one plan and one sum. An id goes to the first bank that holds it.
void forward(std::span<const Bank> banks, const Input& x, const Routes& routes, const MutableView& out,
             const ForwardOptions& options = {});
std::size_t workspace_bytes(std::span<const Bank> banks, std::int64_t tokens, int top_k);

// What a precision makes of BF16 activations [T, K]: F32 [T, K], the exact operands of a matrix product.
Tensor round_activations(const TensorView& x, const ExpertsOptions& options, Stream stream = {});

}  // namespace moefuse
