// The Hopper back end: lowers a call to the arguments of its kernels, and launches them.
#include "backend/backend.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <stdexcept>

#include "cuda/experts/few_routes.hpp"
#include "cuda/experts/kernels.hpp"
#include "cuda/experts/workspace.hpp"
#include "cuda/runtime.hpp"

namespace moefuse::cuda {
namespace {

using backend::BankCall;
using backend::Rows;

Operand operand_of(const Rows& rows, const Strided& scales, int cols) {
  const int bytes = size_of(rows.dtype);
  return {.data = static_cast<const std::byte*>(rows.data),
          .stride = rows.stride * bytes / 16,
          .row_bytes = cols * bytes,
          .scales = scales};
}

Operand operand_of(const QuantizeJob& job) {
  const Rows rows{.data = job.out,
                  .dtype = job.precision == Precision::kFP8 ? DType::kE4M3 : DType::kBF16,
                  .stride = round_up(job.cols, kQuantizedRowStep)};
  Operand operand = operand_of(rows, {}, round_up(job.cols, 16));
  if (job.precision != Precision::kMXFP8) operand.source_factors = job.scales;
  return operand;
}

// The tokens of a call.
struct Tokens {
  Rows rows;
  Strided scales;
  std::int64_t count = 0;
  int cols = 0;
};

// What the gate/up product reads: the caller's rows where they suit it, else the output of a job, which banks that
// round alike share.
Operand input_operand(const ExpertsConfig& config, const Tokens& x, InputJobs& inputs, Workspace& workspace) {
  const Precision precision = config.precision();
  if (!is_quantized(precision) || (precision == Precision::kFP8 && x.rows.dtype == DType::kE4M3)) {
    return operand_of(x.rows, x.scales, x.cols);
  }
  for (const InputJob& job : std::span(inputs.jobs, inputs.count)) {
    if (job.precision == precision && job.power_of_two_scales == config.options.power_of_two_scales &&
        job.nvfp4_scale == config.options.input_scale) {
      return operand_of(job);
    }
  }
  return operand_of(inputs.jobs[inputs.count++] =
                        input_job(config.options, precision, x.rows, x.scales, x.count, x.cols, workspace));
}

// The multiprocessors that a call may hold.
struct Budget {
  int multiprocessors = 1;
  bool whole_device = true;

  static Budget of(Device device, int max_sms) {
    const int all = multiprocessor_count(device);
    const bool whole = max_sms == 0 || max_sms >= all;
    return {.multiprocessors = whole ? all : max_sms, .whole_device = whole};
  }
};

// Paired blocks suit calls whose experts can expect few tokens, but not so few that some multiprocessors would get two
// tiles and others none. They would not keep within a budget: nothing makes two of them take the same multiprocessor.
const ExpertsKernel& choose_kernel(const BankKernels& kernels, int experts, int rows, const Budget& budget) {
  const bool few_tokens = rows > 32 && rows <= 16 * experts;
  return kernels.paired.function != nullptr && few_tokens && budget.whole_device ? kernels.paired : kernels.whole;
}

struct LoweredBank {
  const ExpertsKernel* kernel = nullptr;
  BankPlan plan;
  ExpertsParams params;
};

// All of a bank but where its input comes from and its output goes.
LoweredBank lower_bank(const BankCall& bank, int rows, const Budget& budget, Workspace& workspace) {
  const ExpertsConfig& config = bank.config;
  const BankKernels& kernels = kernels_for(config);
  const auto [gate_up, down] = PackedLayout(config, kernels.shape).matrices;
  const ExpertsKernel& kernel = choose_kernel(kernels, config.experts, rows, budget);
  const bool quantized = is_quantized(config.precision());

  const Workload work{.strips = {gate_up.strips, down.strips},
                      .units = {gate_up.units, down.units},
                      .unit_bytes = kernels.shape.unit_bytes,
                      .max_width = kernel.max_width,
                      .quantized_cols = quantized ? down.cols : 0,
                      .workers = budget.multiprocessors * kernel.blocks_per_multiprocessor,
                      .min_tile_strips = config.options.batch_invariant ? 2 : 1};
  const BankPlan plan{.rules = ScheduleRules(work),
                      .experts = config.experts,
                      .queue = workspace.take<WorkQueue>(1),
                      .blocks = workspace.take<Block>(max_blocks(config.experts, rows)),
                      .max_blocks = max_blocks(config.experts, rows)};

  // Rows start at whole cache lines, so that no load of a unit straddles two.
  const int stride = round_up(down.cols, 64);
  auto* intermediate = workspace.take<std::uint16_t>(std::int64_t{rows} * stride);
  const Rows unrounded{.data = intermediate, .stride = stride};
  ExpertsParams params{
      .products = {{.weights = gate_up, .out = intermediate, .out_stride = stride, .out_cols = down.cols},
                   {.weights = down, .tokens = operand_of(unrounded, {}, down.cols)}},
      .packed = bank.packed,
      .packed_stride = bank.packed_stride,
      .activation = config.options.activation.kind,
      .queue = plan.queue,
      .blocks = plan.blocks};
  if (quantized) {
    params.intermediate = input_job(config.options, config.precision(), unrounded, {}, rows, down.cols, workspace);
    params.products[kDown].tokens = operand_of(params.intermediate);
  }
  return {.kernel = &kernel, .plan = plan, .params = params};
}

void write_rows_to(Product& product, void* rows, std::int64_t stride, int cols) {
  if (stride > std::numeric_limits<std::uint32_t>::max()) {
    throw std::invalid_argument("out has rows 2^32 or more elements apart, which is past a GPU's limit");
  }
  product.out = static_cast<std::uint16_t*>(rows);
  product.out_stride = stride;
  product.out_cols = cols;
}

Routing routing_of(const backend::ForwardCall& call) {
  const int routed = static_cast<int>(std::ranges::count(call.banks(), false, &BankCall::shared));
  const int per_token = call.top_k + call.bank_count - routed;
  Routing routing{.ids = call.ids,
                  .weights = call.weights,
                  .tokens = call.tokens,
                  .top_k = call.top_k,
                  .terms_per_token = per_token,
                  .per_token_reciprocal = ((1U << 31) / std::max(per_token, 1)) + 1,
                  .scale = call.scale,
                  .routed_banks = routed};
  std::ranges::transform(call.banks(), routing.banks, [](const BankCall& bank) {
    return BankRouting{.experts = bank.config.experts,
                       .first_expert = bank.first_expert,
                       .expert_map = bank.expert_map,
                       .map_size = bank.map_size,
                       .weights_on_input = bank.config.options.weights_on_input && !bank.shared,
                       .shared_weights = bank.shared_weights};
  });
  return routing;
}

struct LoweredCall {
  PlanParams plan;
  std::array<LoweredBank, kMaxBanks> banks;
  CombineParams combine;
};

// Sorted rows are numbered across the call: the routed banks share the first T k, and each shared bank has T more.
LoweredCall lower(const backend::ForwardCall& call, const Budget& budget, Workspace& workspace) {
  LoweredCall lowered;
  PlanParams& plan = lowered.plan;
  plan.routing = routing_of(call);
  plan.bank_count = call.bank_count;

  const int terms = plan.routing.terms();
  plan.terms = workspace.take<Term>(terms);
  plan.row_tokens = workspace.take<int>(terms);
  plan.row_weights = workspace.take<float>(terms);
  auto* down_rows = workspace.take<std::uint16_t>(std::int64_t{terms} * call.cols);

  Tokens x{.rows = call.x, .scales = call.x_scales, .count = call.tokens, .cols = call.cols};
  x.scales.outer_stride = 0;  // the same for every expert
  for (int index = 0; index < call.bank_count; ++index) {
    const BankCall& bank = call.banks()[index];
    const int first_row = bank.shared ? call.tokens * (call.top_k + index - plan.routing.routed_banks) : 0;
    LoweredBank& own = lowered.banks[index];
    own = lower_bank(bank, bank.shared ? call.tokens : call.tokens * call.top_k, budget, workspace);
    own.plan.first_row = first_row;
    own.plan.first_counter = plan.counters;
    plan.banks[index] = own.plan;
    plan.counters += bank.config.experts;

    Operand& input = own.params.products[kGateUp].tokens;
    input = input_operand(bank.config, x, plan.inputs, workspace);
    if (plan.terms == nullptr) continue;  // only the size is wanted
    input.source_rows = plan.row_tokens + first_row;
    if (plan.routing.banks[index].weights_on_input) input.sorted_factors = plan.row_weights + first_row;
    write_rows_to(own.params.products[kDown], down_rows + (std::int64_t{first_row} * call.cols), call.cols, call.cols);
  }
  plan.slices = sort_slices(terms);
  plan.slice_counts = workspace.take<int>(std::int64_t{plan.slices} * plan.counters);

  lowered.combine = {.terms = plan.terms,
                     .tokens = call.tokens,
                     .terms_per_token = plan.routing.terms_per_token,
                     .rows = down_rows,
                     .row_type = call.x.dtype == DType::kF16 ? DType::kF16 : DType::kBF16,
                     .cols = call.cols,
                     .add = call.add,
                     .out = call.out};
  return lowered;
}

struct LoweredGroups {
  GroupedPlanParams plan;
  LoweredBank bank;
};

LoweredGroups lower(const backend::GroupedCall& call, const Budget& budget, Workspace& workspace) {
  Tokens x{.rows = call.x, .scales = call.x_scales, .count = call.rows, .cols = call.cols};
  // The kernels index scales by the row in the whole input, not by the row in its expert's group.
  x.scales.outer_stride = call.starts == nullptr ? x.scales.outer_stride - (call.capacity * x.scales.row_stride) : 0;

  LoweredBank bank = lower_bank(call.bank, call.rows, budget, workspace);
  InputJobs inputs;
  bank.params.products[kGateUp].tokens = input_operand(call.bank.config, x, inputs, workspace);
  write_rows_to(bank.params.products[kDown], call.out.data, call.out.stride, call.cols);
  return {.plan = {.bank = bank.plan,
                   .starts = call.starts,
                   .counts = call.counts,
                   .rows = call.rows,
                   .capacity = call.capacity,
                   .input = inputs.jobs[0]},
          .bank = bank};
}

template <class Call>
std::size_t workspace_of(const Call& call) {
  Workspace sizing;
  lower(call, Budget(), sizing);
  return sizing.bytes();
}

void launch_bank(LoweredBank& bank, bool follows_plan, const Budget& budget, Stream stream) {
  bank.params.follows_plan = follows_plan;
  bank.params.shares_sms = budget.whole_device;
  const Grid grid{.blocks = static_cast<unsigned>(budget.multiprocessors * bank.kernel->blocks_per_multiprocessor),
                  .threads = static_cast<unsigned>(bank.kernel->threads),
                  .shared_bytes = bank.kernel->shared_bytes,
                  .dependent = true};
  launch(bank.kernel->function, grid, stream, bank.params);
}

class HopperExperts final : public backend::ExpertsBackend {
 public:
  [[nodiscard]] std::size_t packed_bytes(const ExpertsConfig& config) const override {
    return PackedLayout(config, kernels_for(config).shape).bytes;
  }

  void pack(const backend::PackCall& call, backend::Queue queue) const override {
    const DeviceScope scope(queue.device);
    launch_pack(call, queue.stream);
  }

  // The largest call of a shape has the bank's full width, and input that must be quantized.
  [[nodiscard]] std::size_t workspace_bytes(const backend::LayerShape& shape) const override {
    const backend::ForwardCall call{shape, shape.banks().front().config.hidden};
    return std::max(workspace_of(call), few_routes_workspace_bytes(call));
  }

  void forward(const backend::ForwardCall& call, backend::Queue queue) const override {
    const DeviceScope scope(queue.device);
    const auto budget = Budget::of(queue.device, call.max_sms);
    // Its launches overlap, and so would not keep within a budget.
    if (budget.whole_device && run_few_routes(call, routing_of(call), budget.multiprocessors, queue.stream)) return;
    Workspace workspace(call.workspace);
    LoweredCall lowered = lower(call, budget, workspace);
    launch_plan(lowered.plan, queue.stream);
    // Shared banks go first. They have few, long tiles, which the routed banks then run beside.
    for (int index = call.bank_count - 1; index >= 0; --index) {
      launch_bank(lowered.banks[index], index == call.bank_count - 1, budget, queue.stream);
    }
    launch_combine(lowered.combine, budget.multiprocessors, queue.stream);
  }

  [[nodiscard]] std::size_t grouped_workspace_bytes(const ExpertsConfig& config, int rows) const override {
    return workspace_of(backend::GroupedCall{.bank = {.config = config}, .rows = rows, .cols = config.hidden});
  }

  void forward_grouped(const backend::GroupedCall& call, backend::Queue queue) const override {
    const DeviceScope scope(queue.device);
    const auto budget = Budget::of(queue.device, call.max_sms);
    Workspace workspace(call.workspace);
    LoweredGroups lowered = lower(call, budget, workspace);
    launch_grouped_plan(lowered.plan, queue.stream);
    launch_bank(lowered.bank, true, budget, queue.stream);
  }

  void round_activations(const backend::RoundCall& call, backend::Queue queue) const override {
    const DeviceScope scope(queue.device);
    launch_round(call, queue);
  }
};

}  // namespace
}  // namespace moefuse::cuda

const moefuse::backend::ExpertsBackend& moefuse::backend::cuda_experts() {
  static const cuda::HopperExperts kBackend;
  return kBackend;
}
