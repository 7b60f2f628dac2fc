// The arguments of the three kernels of a call: plan, experts (once per bank) and combine.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/calls.hpp"
#include "cuda/experts/layout.hpp"
#include "cuda/experts/schedule.hpp"

namespace moefuse::cuda {

using formats::Strided;

// Quantized rows are this many values apart, or a multiple: whole cache lines.
inline constexpr int kQuantizedRowStep = 128;

// Rounds BF16 rows to a precision's operands: E4M3 for fp8, else BF16 values.
struct QuantizeJob {
  Precision precision = Precision::kBF16;
  bool power_of_two_scales = false;
  int cols = 0;
  const std::byte* in = nullptr;
  std::int64_t in_stride = 0;  // in bytes
  std::byte* out = nullptr;    // null: nothing to do
  float* scales = nullptr;     // fp8 and nvfp4: one per row
};

// The token side of a matrix product.
struct Operand {
  const std::byte* data = nullptr;
  std::int64_t stride = 0;  // in chunks of 16 bytes
  int row_bytes = 0;        // what lies beyond counts as zero
  // Of input that came in FP8: one per row and unit. outer_stride is added once per expert, for inputs laid out by
  // expert.
  Strided scales;
  const int* source_rows = nullptr;       // the row that each sorted row reads; null is itself
  const float* source_factors = nullptr;  // by source row, multiplies the sum
  const float* sorted_factors = nullptr;  // by sorted row, likewise
};

struct Product {
  MatrixLayout weights;
  Operand tokens;
  std::uint16_t* out = nullptr;  // by sorted row
  std::int64_t out_stride = 0;
  int out_cols = 0;
};

struct ExpertsParams {
  Product products[2];  // by Projection
  QuantizeJob intermediate;
  const std::byte* packed = nullptr;
  std::int64_t packed_stride = 0;
  Activation::Kind activation = Activation::Kind::kSwiGLU;
  WorkQueue* queue = nullptr;
  Block* blocks = nullptr;
  bool follows_plan = false;  // the kernel ahead in the stream is the plan, not another bank
  bool shares_sms = false;    // the next kernel may take multiprocessors as this one leaves them
};

// Which ids a bank holds, and how it weights them.
struct BankRouting {
  int experts = 0;
  int first_expert = 0;
  const std::int32_t* expert_map = nullptr;
  int map_size = 0;
  bool weights_on_input = false;
  const float* shared_weights = nullptr;
};

// A token has a term for each of its routes, then one for each shared bank.
struct Routing {
  Strided ids;
  Strided weights;
  int tokens = 0;
  int top_k = 0;
  int terms_per_token = 0;
  std::uint32_t per_token_reciprocal = 0;  // 2^31 / terms_per_token, rounded up
  float scale = 1;
  int routed_banks = 0;
  BankRouting banks[kMaxBanks];  // routed banks first

  [[nodiscard]] MOEFUSE_HD int terms() const { return tokens * terms_per_token; }
};

struct BankPlan {
  ScheduleRules rules;
  int experts = 0;
  int first_counter = 0;  // the banks' experts are counted in one array
  int first_row = 0;      // the sorted row that the bank's blocks count from
  WorkQueue* queue = nullptr;
  Block* blocks = nullptr;
  int max_blocks = 0;
};

// Quantizes the input, or widens MXFP8 input to BF16 when it has `given_scales`.
struct InputJob : QuantizeJob {
  float nvfp4_scale = 0;
  Strided given_scales;
};

struct InputJobs {
  InputJob jobs[kMaxBanks];
  int count = 0;
};

// One term of a token's sum, for the combine.
struct alignas(8) Term {
  int row;  // sorted; -1 when no bank holds the route
  float weight;
};

struct PlanParams {
  Routing routing;
  BankPlan banks[kMaxBanks];
  int bank_count = 0;
  int counters = 0;
  int slices = 0;               // thread blocks that sort; the rest run the input jobs
  int* slice_counts = nullptr;  // [slices, counters]
  Term* terms = nullptr;
  int* row_tokens = nullptr;
  float* row_weights = nullptr;  // written for banks that weight their input
  InputJobs inputs;
  int input_rows = 0;  // per thread block
};

struct GroupedPlanParams {
  BankPlan bank;
  const std::int32_t* starts = nullptr;
  const std::int32_t* counts = nullptr;
  int rows = 0;
  int capacity = 0;
  InputJob input;
  int input_rows = 0;  // that a thread block takes at a time
};

struct CombineParams {
  const Term* terms = nullptr;
  int tokens = 0;
  int terms_per_token = 0;
  const std::uint16_t* rows = nullptr;  // the down projections, by sorted row
  DType row_type = DType::kBF16;
  int cols = 0;
  backend::Rows add;
  backend::MutableRows out;
};

}  // namespace moefuse::cuda
