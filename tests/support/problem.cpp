#include "support/problem.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "formats/floats.hpp"
#include "support/random_bank.hpp"

namespace moefuse::test {
namespace {

constexpr std::int64_t kRowAlignmentBytes = 16;

// The ids that the routed banks hold lie below this.
int id_count(const Case& c) {
  int count = 1;
  for (const BankCase& bank : c.banks) count = std::max(count, bank.shared ? 0 : bank.first_expert + bank.experts);
  return count;
}

double dead_id(const Case& c, Random& random) {
  const double count = id_count(c);
  if (!c.weight_type) return random.pick<double>({-1, count, -32768, 32767});
  // A 64-bit id whose low half is 1 must not pass for 1.
  const double far = c.id_type == DType::kI64 ? 0x1p32 + 1 : std::numeric_limits<std::int32_t>::max();
  return random.pick<double>({-1, count, far, -far - 1});
}

double live_id(const Case& c, int slot, Random& random) {
  const int count = id_count(c);
  if (c.load == Load::kOneHot && slot == 0) return count / 2;  // NOLINT(bugprone-integer-division)
  if (c.load == Load::kSkewed) return std::floor(std::pow(count + 1, random.uniform(0, 1))) - 1;
  return random.between(0, count - 1);
}

Routes random_routes(const Case& c, Random& random, Problem& owner) {
  std::vector<double> ids;
  std::vector<double> weights;
  for (int i = 0; i < c.tokens * c.top_k; ++i) {
    const bool dead = c.dead_ids && random.chance(0.25);
    const double id = c.ids.empty() ? live_id(c, i % c.top_k, random) : c.ids[i];
    ids.push_back(dead ? dead_id(c, random) : id);
    weights.push_back(dead ? std::nan("") : random.uniform(0.25, 1));
    if (!c.weight_type) ids.back() = ids.back() * 65536 + formats::float_to_bf16(static_cast<float>(weights.back()));
  }
  const Shape shape{c.tokens, c.top_k};
  if (!c.weight_type) return {.ids = owner.lay_out(tensor_of(DType::kI32, shape, ids))};
  return {.ids = owner.lay_out(tensor_of(c.id_type, shape, ids)),
          .weights = owner.lay_out_transposed(tensor_of(*c.weight_type, shape, weights))};
}

Input random_input(const Case& c, const Shape& shape, Random& random, Problem& owner) {
  const Recipe& recipe = c.banks.front().recipe;
  if (!c.quantized_input) return {.values = owner.lay_out(random_tensor(recipe.dtype(), shape, random, 1, c.data))};
  const bool mx = recipe.precision == Precision::kMXFP8;
  const int group = mx ? 32 : 128;
  const Tensor scales =
      tensor_from(mx ? DType::kE8M0 : DType::kF32, {c.tokens, (shape[1] + group - 1) / group}, [&](std::int64_t) {
        const double sign = mx || random.chance(0.5) ? 1 : -1;
        return sign * random.uniform(0.5, 2) / 64;
      });
  return {.values = owner.lay_out(random_tensor(DType::kE4M3, shape, random, 64, c.data)),
          .scales = owner.lay_out_transposed(scales)};
}

Placement random_placement(const BankCase& bank, Random& random, Problem& owner) {
  if (!bank.mapped) return {.first_expert = bank.first_expert};
  std::vector<double> map(bank.first_expert + bank.experts, -1);
  std::iota(map.begin() + bank.first_expert, map.end(), 0);
  for (int i = 1; i < std::ssize(map); ++i) std::swap(map[i], map[random.between(0, i)]);
  return {.expert_map = owner.keep(tensor_of(DType::kI32, {std::ssize(map)}, map))};
}

}  // namespace

TensorView Problem::keep(const Tensor& tensor) { return memory.emplace_back(tensor); }

Quantized Problem::keep(const QuantizedTensor& weights) {
  for (const Tensor& part : {weights.data, weights.scales, weights.global_scale}) keep(part);
  return weights;
}

Quantized Problem::quantized(const TensorView& weights, const Recipe& recipe) {
  return keep(quantize(weights, recipe.format, {.block = recipe.block}));
}

TensorView Problem::lay_out(const Tensor& tensor) {
  if (!strided) return keep(tensor);
  const TensorView& from = tensor;
  const std::int64_t margin = kRowAlignmentBytes / size_of(from.dtype);
  const TensorView wide = keep(poisoned(from.dtype, {from.shape[0] + 2, from.shape[1] + 3 * margin}));
  const TensorView inside = wide.slice(0, 1, from.shape[0]).slice(1, margin, from.shape[1]);
  copy(from, writable(inside));
  return inside;
}

TensorView Problem::lay_out_transposed(const Tensor& tensor) {
  return strided ? keep_transposed(tensor) : keep(tensor);
}

// A vector has no axes to swap, so it takes every other element.
TensorView Problem::keep_transposed(const TensorView& tensor) {
  if (tensor.rank == 1) {
    const TensorView spaced = keep(poisoned(tensor.dtype, {2 * tensor.shape[0]})).slice(0, 1, tensor.shape[0], 2);
    copy(tensor, writable(spaced));
    return spaced;
  }
  const int last = tensor.rank - 1;
  return keep(copy_to(tensor.transposed(last - 1, last), Device::cpu())).transposed(last - 1, last);
}

reference::Expected Problem::expected(const reference::Sample& sample, bool quantize_activations) const {
  return reference::forward(
      banks, x, routes, {.scale = scale, .add = add, .sample = sample, .quantize_activations = quantize_activations});
}

reference::Bounds Problem::bounds() const {
  reference::Bounds loosest;
  for (const reference::Bank& bank : banks) {
    const reference::Bounds own = reference::bounds(*bank.options.precision);
    if (own.row > loosest.row) loosest = own;
  }
  return loosest;
}

Problem make_call(const Case& c) {
  Random random(c.seed);
  Problem problem{.description = describe(c), .scale = c.scale, .strided = c.strided};
  const Shape shape{c.tokens, c.cols == 0 ? c.hidden : c.cols};
  problem.x = random_input(c, shape, random, problem);
  problem.routes = random_routes(c, random, problem);
  if (c.add) problem.add = problem.lay_out(random_tensor(*c.add, shape, random, 0.5));
  switch (c.in_place) {
    case InPlace::kOverX: problem.out = problem.x.values; break;
    case InPlace::kOverAdd: problem.out = problem.add; break;
    case InPlace::kNo:
      problem.out = problem.lay_out(poisoned(c.f32_out ? DType::kF32 : c.banks.front().recipe.dtype(), shape));
  }
  for (const BankCase& bank : c.banks) {
    const ExpertsOptions options{.activation = bank.activation,
                                 .precision = bank.recipe.precision,
                                 .power_of_two_scales = bank.power_of_two_scales,
                                 .input_scale = bank.calibrated ? 3.5F / 2688 : 0,
                                 .weights_on_input = bank.weights_on_input,
                                 .batch_invariant = c.batch_invariant};
    problem.banks.push_back({.options = options, .shared = bank.shared});
  }
  return problem;
}

Problem make_problem(const Case& c) {
  Problem problem = make_call(c);
  Random random(~c.seed);  // apart from the call's, so that the weights do not depend on the tokens
  for (std::size_t i = 0; i < c.banks.size(); ++i) {
    problem.banks[i].weights = random_weights(c.banks[i], c, random, problem);
    problem.banks[i].placement = random_placement(c.banks[i], random, problem);
    if (c.banks[i].shared_weights) {
      problem.banks[i].shared_weights = problem.keep(uniform_tensor(DType::kF32, {c.tokens}, random, 0.25, 1));
    }
  }
  return problem;
}

}  // namespace moefuse::test
