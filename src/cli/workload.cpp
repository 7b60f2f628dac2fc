#include "cli/workload.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <stdexcept>

#include "moefuse/random.hpp"
#include "moefuse/timing.hpp"

namespace moefuse::cli {
namespace {

// With the run that time_runs() leaves out, nine replays, of which the last seven count.
constexpr int kWarmRuns = 1;
constexpr int kTimedRuns = 7;

// An H100 SXM's peaks, as measured, per microsecond.
constexpr double kLaunchUs = 1.5;
constexpr double kPeakBytes = 3.2e6;
constexpr double kPeak16BitFlops = 830e6;
constexpr double kPeakFp8Flops = 1500e6;

using Random = std::mt19937_64;

// The operands of all the calls, one call's rows after another's.
struct Calls {
  int count = 0;
  std::int64_t rows = 0;  // of one call
  Tensor x;
  Tensor out;
  Tensor ids;  // under kGrouped, each row's expert or -1; under kMoE, what its router chooses
  Tensor weights;
  Tensor token_ids;  // for a hash table
  Tensor starts;     // kGrouped: [count * experts]
  Tensor counts;

  // One call's share of an operand.
  [[nodiscard]] MutableView part(const Tensor& operand, int call) const {
    const MutableView& all = operand.view();
    return all.present() ? all.slice(0, call * (all.shape[0] / count), all.shape[0] / count) : all;
  }
};

int call_count(Device device, int tokens) {
  if (device.is_cuda()) return tokens <= 512 ? 16 : 4;
  return std::max(16 / tokens, 1);  // past a few tokens, one call outgrows a CPU's cache
}

std::discrete_distribution<int> popularity(Routing routing, int experts) {
  std::vector<double> shares(experts, 1.0);
  if (routing == Routing::kZipf) {
    for (int rank = 0; rank < experts; ++rank) shares[rank] = 1.0 / (rank + 1);
    std::ranges::shuffle(shares, Random());  // or the local experts would always be the busiest
  }
  return {shares.begin(), shares.end()};
}

void draw_routes(Calls& calls, const Subject& subject, Routing routing, Random& random) {
  const int top_k = subject.top_k();
  calls.ids = Tensor(DType::kI32, {calls.count * calls.rows, top_k});
  calls.weights = Tensor(DType::kF32, calls.ids.view().sizes());
  auto expert = popularity(routing, subject.experts);
  const std::span<int> ids = calls.ids.values<int>();
  for (int* token = ids.data(); token != ids.data() + ids.size(); token += top_k) {
    int* slot = token;
    if (routing == Routing::kHot) *slot++ = 0;
    while (slot != token + top_k) {
      *slot = expert(random);
      if (std::find(token, slot, *slot) == slot) ++slot;
    }
  }
  std::uniform_real_distribution<float> share(0.5F / top_k, 1.5F / top_k);
  for (float& weight : calls.weights.values<float>()) weight = share(random);
}

// Turns routed tokens into the rows that a dispatch would deliver.
void group_routes(Calls& calls, int experts, int capacity) {
  calls.counts = Tensor(DType::kI32, {calls.count * experts});
  calls.starts = Tensor(DType::kI32, {calls.count * experts});
  const std::span<int> counts = calls.counts.values<int>();
  const std::span<int> starts = calls.starts.values<int>();
  const std::span<int> ids = calls.ids.values<int>();
  std::ranges::fill(counts, 0);
  for (std::size_t route = 0; route < ids.size(); ++route) {
    if (ids[route] < experts) ++counts[route / (ids.size() / calls.count) * experts + ids[route]];
  }
  if (const int most = std::ranges::max(counts); capacity > 0 && most > capacity) {
    throw std::invalid_argument(fmt::format("--capacity is {}, but one expert has {} rows", capacity, most));
  }

  calls.rows = 1;
  for (int group = 0, end = 0; group < std::ssize(counts); ++group) {
    starts[group] = group % experts == 0 ? 0 : end;
    end = starts[group] + std::max(capacity, counts[group]);
    calls.rows = std::max<std::int64_t>(calls.rows, end);
  }

  calls.ids = Tensor(DType::kI32, {calls.count * calls.rows, 1});
  calls.weights = Tensor(DType::kF32, calls.ids.view().sizes());
  std::ranges::fill(calls.ids.values<int>(), -1);
  std::ranges::fill(calls.weights.values<float>(), 1.0F);
  for (int group = 0; group < std::ssize(counts); ++group) {
    const auto rows = calls.ids.values<int>().subspan(group / experts * calls.rows + starts[group], counts[group]);
    std::ranges::fill(rows, group % experts);
  }
}

// Finds the routes that the layer will take, so that its work can be counted.
void run_router(Calls& calls, const Subject& subject, Random& random) {
  const MoEParts& parts = subject.moe->parts();
  const Device device = subject.device();
  const std::int64_t tokens = calls.count * calls.rows;
  if (const TensorView& table = parts.router.tables().hash_table; table.present()) {
    const Tensor token_ids(DType::kI64, {tokens});
    std::uniform_int_distribution<std::int64_t> word(0, table.shape[0] - 1);
    for (std::int64_t& id : token_ids.values<std::int64_t>()) id = word(random);
    calls.token_ids = copy_to(token_ids, device);
  }
  const Tensor logits(DType::kF32, {tokens, subject.experts}, device);
  calls.ids = Tensor(DType::kI32, {tokens, subject.top_k()}, device);
  calls.weights = Tensor(DType::kF32, calls.ids.view().sizes(), device);
  router_logits(calls.x, parts.projection, logits);
  parts.router.route(logits, {.ids = calls.ids, .weights = calls.weights}, calls.token_ids);
  synchronize(device);
}

Calls make_calls(const Subject& subject, int tokens, const WorkloadOptions& options) {
  const Device device = subject.device();
  const ExpertsConfig& config = subject.config();
  const std::uint64_t seed = std::uint64_t{1000} * tokens;
  Random random(seed);
  Calls calls{.count = call_count(device, tokens), .rows = tokens};
  if (subject.entry != Entry::kMoE) draw_routes(calls, subject, options.routing, random);
  if (subject.entry == Entry::kGrouped) group_routes(calls, config.experts, options.capacity);
  for (Tensor* operand : {&calls.ids, &calls.weights, &calls.starts, &calls.counts}) {
    *operand = copy_to(*operand, device);
  }

  calls.x = Tensor(token_type(config), {calls.count * calls.rows, config.hidden}, device);
  calls.out = Tensor(token_type(config), calls.x.view().sizes(), device);
  fill_normal(calls.x, seed);
  fill_normal(calls.out, seed + 1);  // a row that no call writes must not pass by what the memory held before
  if (subject.entry == Entry::kMoE) run_router(calls, subject, random);
  return calls;
}

std::size_t workspace_size(const Subject& subject, std::int64_t rows) {
  if (subject.entry == Entry::kMoE) return subject.moe->workspace_bytes(rows);
  if (subject.entry == Entry::kGrouped) return subject.banks().front().experts.grouped_workspace_bytes(rows);
  return workspace_bytes(subject.banks(), rows, subject.top_k());
}

void issue_call(const Subject& subject, const Calls& calls, int call, const Launch& launch) {
  const auto part = [&](const Tensor& operand) { return calls.part(operand, call); };
  const Input x{.values = part(calls.x)};
  if (subject.entry == Entry::kMoE) {
    subject.moe->forward(x.values, part(calls.out), {.launch = launch}, part(calls.token_ids));
  } else if (subject.entry == Entry::kGrouped) {
    const Groups groups{.starts = part(calls.starts), .counts = part(calls.counts)};
    subject.banks().front().experts.forward_grouped(x, groups, part(calls.out), launch);
  } else {
    const Routes routes{.ids = part(calls.ids), .weights = part(calls.weights)};
    forward(subject.banks(), x, routes, part(calls.out), {.launch = launch});
  }
}

double median_us(const Subject& subject, const Calls& calls, int max_sms) {
  const Device device = subject.device();
  const Tensor workspace(DType::kU8, {static_cast<std::int64_t>(workspace_size(subject, calls.rows))}, device);
  synchronize(device);
  std::vector<double> runs = time_runs(device, kWarmRuns + kTimedRuns, [&](Stream stream) {
    for (int call = 0; call < calls.count; ++call) {
      issue_call(subject, calls, call, {.workspace = workspace, .stream = stream, .max_sms = max_sms});
    }
  });
  std::sort(runs.begin() + kWarmRuns, runs.end());
  return runs[kWarmRuns + kTimedRuns / 2] / calls.count;
}

// How many of each call's routes go to each expert: [call * experts + id].
std::vector<int> expert_loads(std::span<const int> ids, int calls, int experts) {
  std::vector<int> loads(static_cast<std::size_t>(calls) * experts);
  for (std::size_t route = 0; route < ids.size(); ++route) {
    if (ids[route] >= 0) ++loads[route / (ids.size() / calls) * experts + ids[route]];
  }
  return loads;
}

Work count_work(const Subject& subject, const Calls& calls, std::span<const int> ids) {
  Work work;
  double matrix_us = 0;
  const auto add_product = [&](double weights, double bits, double rows, Precision precision) {
    if (rows > 0) work.bytes += weights * bits / 8;
    work.flops += 2 * weights * rows;
    matrix_us += 2 * weights * rows / (precision == Precision::kFP8 ? kPeakFp8Flops : kPeak16BitFlops);
  };

  const std::vector<int> loads = expert_loads(ids, calls.count, subject.experts);
  const double hidden = subject.config().hidden;
  const auto tokens = static_cast<double>(calls.rows);
  for (int call = 0; call < calls.count; ++call) {
    for (const BankWeights& bank : subject.weights.banks) {
      const ExpertsConfig& config = bank.config;
      const double weights = (config.options.activation.gated() ? 3 : 2) * hidden * config.intermediate;
      const double bits = bits_per_weight(config.format);
      if (bank.shared) add_product(weights, bits, tokens, config.precision());
      for (const int id : bank.ids) add_product(weights, bits, loads[call * subject.experts + id], config.precision());
    }
    if (subject.entry == Entry::kMoE) {
      add_product(subject.experts * hidden, 8 * size_of(subject.weights.projection.weight.dtype), tokens,
                  Precision::kBF16);
    }
  }
  const double rows =
      subject.entry == Entry::kGrouped ? std::reduce(loads.begin(), loads.end(), 0.0) : calls.count * tokens;
  work.bytes += 2 * rows * hidden * size_of(calls.x.view().dtype);

  work.bytes /= calls.count;
  work.flops /= calls.count;
  work.floor_us = std::max(kLaunchUs + work.bytes / kPeakBytes, matrix_us / calls.count);
  return work;
}

// Rows spread over all the calls, from among those that reach a local expert: the others would prove little.
reference::Sample sample_rows(const Subject& subject, const Tensor& ids, int count) {
  std::vector<bool> local(subject.experts);
  for (const BankWeights& bank : subject.weights.banks) {
    for (const int id : bank.ids) local[id] = true;
  }
  const std::int64_t top_k = ids.view().shape[1];
  reference::Sample candidates;
  for (std::int64_t row = 0; row < ids.view().shape[0]; ++row) {
    const auto slots = ids.values<int>().subspan(row * top_k, top_k);
    if (std::ranges::any_of(slots, [&](int id) { return id >= 0 && local[id]; })) candidates.push_back(row);
  }
  reference::Sample sample = reference::spread_sample(std::ssize(candidates), count);
  for (std::int64_t& row : sample) row = candidates[row];
  return sample;
}

}  // namespace

Measurement measure(const Subject& subject, int tokens, const WorkloadOptions& options, int check_rows) {
  if (subject.entry == Entry::kGrouped && subject.banks().size() > 1) {
    throw std::invalid_argument("--entry grouped runs one bank, but this layer mixes formats; use --entry experts");
  }
  if (subject.entry == Entry::kMoE && options.routing != Routing::kUniform) {
    throw std::invalid_argument("--routing cannot steer a whole layer's own router; add --entry experts");
  }
  const Calls calls = make_calls(subject, tokens, options);
  const Tensor ids = copy_to(calls.ids, Device::cpu());
  Measurement result{.tokens = tokens,
                     .us = median_us(subject, calls, options.max_sms),
                     .work = count_work(subject, calls, ids.values<int>())};
  if (check_rows == 0) return result;
  if (const reference::Sample sample = sample_rows(subject, ids, check_rows); !sample.empty()) {
    result.verdict = subject.entry == Entry::kMoE
                         ? check_moe(subject.weights, calls.x, calls.token_ids, calls.out, sample)
                         : check_experts(subject.weights, calls.x, {ids, calls.weights}, calls.out, sample);
  }
  return result;
}

}  // namespace moefuse::cli
