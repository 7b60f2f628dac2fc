// Sends tokens to their experts and sums what comes back.
#include <algorithm>
#include <cstddef>
#include <exception>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "reference/expert.hpp"
#include "reference/host_tensor.hpp"
#include "reference/numbers.hpp"
#include "reference/reference.hpp"

namespace moefuse::reference {
namespace {

// The tokens that one expert gets, with the factors on its input and its output.
struct Load {
  std::vector<std::int64_t> rows;
  std::vector<double> input_factors;
  std::vector<double> output_factors;

  void add(std::int64_t row, double weight, bool on_input, double scale) {
    rows.push_back(row);
    input_factors.push_back(on_input ? weight : 1);
    output_factors.push_back(on_input ? scale : scale * weight);
  }
};

struct ExpertIndex {
  std::size_t bank = 0;
  std::int64_t expert = 0;
  auto operator<=>(const ExpertIndex&) const = default;
};

using Loads = std::map<ExpertIndex, Load>;

// Ids are doubles here, which keeps any 64-bit id out of range.
std::optional<ExpertIndex> find_expert(std::span<const Bank> banks, std::span<const HostTensor> maps, double id) {
  for (std::size_t bank = 0; bank < banks.size(); ++bank) {
    if (banks[bank].shared || id < 0) continue;
    double expert = id - banks[bank].placement.first_expert;
    if (maps[bank].present()) {
      expert = id < static_cast<double>(maps[bank].view().shape[0]) ? maps[bank](static_cast<std::int64_t>(id)) : -1;
    }
    if (expert >= 0 && expert < static_cast<double>(banks[bank].weights.up.experts())) {
      return ExpertIndex{.bank = bank, .expert = static_cast<std::int64_t>(expert)};
    }
  }
  return std::nullopt;
}

// Ids and weights, whether they came apart or packed.
std::pair<Matrix, Matrix> read_routes(const Routes& routes, const Sample& sample) {
  Matrix ids = read(routes.ids, sample);
  if (routes.weights.present()) return {ids, read(routes.weights, sample)};
  Matrix weights(ids.rows(), ids.cols());
  for (std::size_t i = 0; i < ids.values().size(); ++i) {
    const auto packed = static_cast<std::int32_t>(ids.values()[i]);
    ids.values()[i] = packed >> 16;
    weights.values()[i] = kBf16.decode(packed & 0xFFFF);
  }
  return {ids, weights};
}

void add_routed(std::span<const Bank> banks, const Routes& routes, const ForwardOptions& options, Loads& loads) {
  std::vector<HostTensor> maps;
  for (const Bank& bank : banks) maps.emplace_back(bank.placement.expert_map);
  const auto [ids, weights] = read_routes(routes, options.sample);
  for (std::int64_t row = 0; row < ids.rows(); ++row) {
    for (std::int64_t slot = 0; slot < ids.cols(); ++slot) {
      if (const std::optional<ExpertIndex> index = find_expert(banks, maps, ids[row][slot])) {
        loads[*index].add(row, weights[row][slot], banks[index->bank].options.weights_on_input, options.scale);
      }
    }
  }
}

Load shared_load(const Bank& bank, const TensorView& x, std::int64_t rows, const Sample& sample) {
  const bool weighted = bank.shared_weights.present();
  const bool gated = bank.shared_gate.present();
  const Matrix weights = weighted ? read(bank.shared_weights, sample) : Matrix();
  const Matrix logits = gated ? router_logits(x, {.weight = bank.shared_gate}, sample) : Matrix();
  Load load;
  for (std::int64_t row = 0; row < rows; ++row) {
    const double weight = (weighted ? weights[row][0] : 1) * (gated ? sigmoid(logits[row][0]) : 1);
    load.add(row, weight, false, 1);  // it is no routing weight, so it never scales the input
  }
  return load;
}

Matrix read_input(const Input& x, const Sample& sample) {
  if (!x.scales.present()) return read(x.values, sample);
  Input typed = x;
  typed.values.dtype = DType::kE4M3;
  if (typed.scales.dtype == DType::kU8) typed.scales.dtype = DType::kE8M0;
  Matrix values = read(typed.values, sample);
  const Matrix scales = read(typed.scales, sample);
  const int group = typed.scales.dtype == DType::kE8M0 ? 32 : 128;
  for (std::int64_t row = 0; row < values.rows(); ++row) {
    for (std::int64_t col = 0; col < values.cols(); ++col) values[row][col] *= scales[row][col / group];
  }
  return values;
}

Precision precision_of(const Bank& bank, const ForwardOptions& options) {
  if (!options.quantize_activations) return Precision::kBF16;
  return bank.options.precision.value_or(default_precision(bank.weights.up.format));
}

Matrix gather(const Matrix& x, std::span<const std::int64_t> rows) {
  Matrix gathered(std::ssize(rows), x.cols());
  for (std::int64_t i = 0; i < gathered.rows(); ++i) std::ranges::copy(x[rows[i]], gathered[i].begin());
  return gathered;
}

// Different experts round independently, but a token that names one expert twice gets the same roundings twice.
void accumulate(const Load& load, const Expected& part, Expected& sum) {
  std::map<std::int64_t, double> slack;
  for (std::int64_t i = 0; i < part.values.rows(); ++i) {
    const std::span<double> row = sum.values[load.rows[i]];
    for (std::size_t col = 0; col < row.size(); ++col) row[col] += load.output_factors[i] * part.values[i][col];
    slack[load.rows[i]] += std::abs(load.output_factors[i]) * part.slack[i];
  }
  for (const auto& [row, own] : slack) sum.slack[row] = std::hypot(sum.slack[row], own);
}

}  // namespace

Expected forward(std::span<const Bank> banks, const Input& x, const Routes& routes, const ForwardOptions& options) {
  const Matrix tokens = read_input(x, options.sample);
  Loads loads;
  add_routed(banks, routes, options, loads);
  for (std::size_t bank = 0; bank < banks.size(); ++bank) {
    if (banks[bank].shared) loads[{.bank = bank}] = shared_load(banks[bank], x.values, tokens.rows(), options.sample);
  }

  Expected sum{
      .values = options.add.present() ? read(options.add, options.sample) : Matrix(tokens.rows(), tokens.cols()),
      .slack = std::vector<double>(tokens.rows())};
  const std::vector<std::pair<ExpertIndex, Load>> jobs(loads.begin(), loads.end());
  std::exception_ptr failure;  // an exception may not leave an OpenMP region
#pragma omp parallel for schedule(dynamic)
  for (const auto& job : jobs) {
    const auto& [index, load] = job;
    try {
      const Bank& bank = banks[index.bank];
      ExpertsOptions settled = bank.options;
      settled.precision = precision_of(bank, options);
      Matrix input = gather(tokens, load.rows);
      if (!x.scales.present()) input = round_activations(input, settled);
      const Expected part = run_expert(bank.weights, settled, index.expert, input, load.input_factors);
#pragma omp critical
      accumulate(load, part, sum);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
  return sum;
}

}  // namespace moefuse::reference
