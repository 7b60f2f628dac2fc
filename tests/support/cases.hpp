// Descriptions of layers and of calls to them, from which make_problem() draws the data.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "moefuse/experts.hpp"
#include "support/tensors.hpp"

namespace moefuse::test {

// A way to store weights, and a precision to run them at.
struct Recipe {
  Format format = Format::kBF16;
  Precision precision = Precision::kBF16;
  BlockShape block;

  [[nodiscard]] DType dtype() const { return format == Format::kF16 ? DType::kF16 : DType::kBF16; }
  [[nodiscard]] bool quantizes() const { return precision != Precision::kBF16 && precision != Precision::kF16; }
  [[nodiscard]] bool has_blocks() const { return format == Format::kFP8 && block.cols != 0; }
  // H and I are multiples of this.
  [[nodiscard]] int alignment() const;
  [[nodiscard]] std::string name() const;
};

// Every supported pair of format and precision, with FP8 by block and by channel.
const std::vector<Recipe>& all_recipes();
std::vector<Recipe> recipes_in(const std::vector<Format>& formats);
// Each format at its default precision.
std::vector<Recipe> default_recipes();
// SwiGLU plain, clamped and as gpt-oss has it, and every other kind. The limits are low enough to be reached.
const std::vector<Activation>& all_activations();

struct BankCase {
  Recipe recipe;
  int experts = 4;
  int intermediate = 128;
  Activation activation;
  std::optional<DType> bias;
  bool own_parameters = false;  // alpha, beta and limit by expert
  bool power_of_two_scales = false;
  bool calibrated = false;  // NVFP4 activations
  bool weights_on_input = false;

  int shard_start = 0;  // the bank is a slice of wider experts, from this channel
  std::optional<GateUpOrder> fused;
  std::optional<DType> scale_type;  // FP8 and NF3
  bool signed_scales = false;       // some scales are negative and some zero
  bool swizzled = false;
  bool unpacked_codes = false;
  bool transposed = false;  // stored [E, K, N]

  int first_expert = 0;
  bool mapped = false;  // by a shuffled expert map, in place of first_expert
  bool shared = false;
  bool shared_weights = false;
};

enum class Load : std::uint8_t {
  kEven,
  kSkewed,  // Zipf
  kOneHot,  // every token's first slot goes to one expert
};

enum class InPlace : std::uint8_t { kNo, kOverX, kOverAdd };

struct Case {
  std::vector<BankCase> banks;
  int tokens = 33;
  int top_k = 2;
  int hidden = 128;
  int cols = 0;  // of the tokens, if fewer than `hidden`
  Data data = Data::kGaussian;
  bool outlier_weights = false;  // with Data::kOutliers, which otherwise only the tokens have
  bool quantized_input = false;

  std::vector<int> ids;  // [tokens, top_k]; empty draws them
  Load load = Load::kEven;
  bool dead_ids = false;  // some ids belong to no bank, and their weights are NaN
  DType id_type = DType::kI32;
  std::optional<DType> weight_type = DType::kF32;  // none: packed into the ids

  float scale = 1;
  std::optional<DType> add;
  bool f32_out = false;
  InPlace in_place = InPlace::kNo;
  bool strided = false;  // every tensor is offset and padded with poison, or transposed
  bool batch_invariant = false;
  std::uint64_t seed = 1;

  // Sets the tokens and their ids, in shuffled order, so that expert e gets counts[e] of them.
  void give_counts(const std::vector<int>& counts);
};

// One line, which leaves defaults out.
std::string describe(const Case& c);

}  // namespace moefuse::test
