#include "support/runner.hpp"

#include <cstddef>
#include <exception>
#include <functional>
#include <stdexcept>

#include "support/report.hpp"

namespace moefuse::test {
namespace {

const std::byte* start_of(const TensorView& view) { return static_cast<const std::byte*>(view.data); }

// The view that lies in `to` as `view` lies in `from`.
MutableView rebase(const TensorView& view, const TensorView& from, const MutableView& to) {
  MutableView moved = writable(view);
  moved.data = static_cast<std::byte*>(to.data) + (start_of(view) - start_of(from));
  moved.device = to.device;
  return moved;
}

}  // namespace

Runner::Runner(const Problem& problem, Device device, const RunOptions& run_options)
    : arena(device), problem_(problem) {
  for (const reference::Bank& bank : problem.banks) {
    banks.push_back({.experts = pack(bank),
                     .placement = {bank.placement.first_expert, mirror(bank.placement.expert_map)},
                     .shared = bank.shared});
  }
  options = {.scale = problem.scale, .launch = {.max_sms = run_options.max_sms}};
  select_tokens(0, problem.out.shape[0]);
  if (run_options.lend_workspace) {
    const std::size_t bytes = workspace_bytes(banks, routes.ids.shape[0], static_cast<int>(routes.ids.shape[1]));
    options.launch.workspace = arena.workspace(bytes);
  }
}

const Tensor& Runner::owner_of(const TensorView& host) const {
  for (const Tensor& tensor : problem_.memory) {
    const std::span<const std::byte> bytes = tensor.values<const std::byte>();
    if (!std::less()(start_of(host), bytes.data()) && std::less()(start_of(host), bytes.data() + bytes.size())) {
      return tensor;
    }
  }
  throw std::logic_error("the problem does not keep one of its tensors");
}

MutableView Runner::mirror(const TensorView& host) {
  if (!host.present() || host.elements() == 0) return arena.hold(host);
  const Tensor& owner = owner_of(host);
  const auto [entry, is_new] = mirrors_.try_emplace(owner.view().data);
  if (is_new) entry->second = arena.hold(owner);
  return rebase(host, owner, entry->second);
}

Quantized Runner::mirror(const Quantized& host) {
  Quantized weights = host;
  for (TensorView* view : {&weights.data, &weights.scales, &weights.global_scale}) *view = mirror(*view);
  return weights;
}

ExpertWeights Runner::mirror(const ExpertWeights& host) {
  ExpertWeights w = host;
  if (w.gate) w.gate = mirror(*w.gate);
  w.up = mirror(w.up);
  w.down = mirror(w.down);
  for (TensorView* view : {&w.gate_bias, &w.up_bias, &w.down_bias, &w.alpha, &w.beta, &w.limit, &w.down_input_scale}) {
    *view = mirror(*view);
  }
  return w;
}

// Into poisoned memory, so that padding which the packer leaves unwritten shows.
Experts Runner::pack(const reference::Bank& bank) {
  const ExpertWeights weights = mirror(bank.weights);
  const ExpertsConfig config = ExpertsConfig::of(weights, bank.options);
  const auto bytes = static_cast<std::int64_t>(packed_bytes(config, arena.device()));
  const MutableView packed = arena.allocate(DType::kU8, {config.experts, bytes});
  poison(packed);
  Experts experts(config, packed);
  experts.load(0, weights);
  return experts;
}

void Runner::select_tokens(std::int64_t first, std::int64_t count) {
  const auto select = [&](const TensorView& host) {
    return host.present() ? mirror(host).slice(0, first, count) : MutableView();
  };
  x = {.values = select(problem_.x.values), .scales = select(problem_.x.scales)};
  routes = {.ids = select(problem_.routes.ids), .weights = select(problem_.routes.weights)};
  out = select(problem_.out);
  options.add = select(problem_.add);
  for (std::size_t i = 0; i < banks.size(); ++i) banks[i].shared_weights = select(problem_.banks[i].shared_weights);
}

void Runner::launch() const {
  if (banks.size() == 1 && !banks[0].shared)
    return banks[0].experts.forward(x, routes, out, options, banks[0].placement);
  forward(banks, x, routes, out, options);
}

Tensor Runner::result() const {
  synchronize(arena.device(), options.launch.stream);
  return copy_to(out, Device::cpu());
}

Tensor Runner::run() const {
  if (options.launch.workspace.present()) poison(options.launch.workspace);
  if (out.data != x.values.data && out.data != options.add.data) poison(out);
  launch();
  return result();
}

::testing::AssertionResult Runner::left_the_rest_alone() const {
  const Problem& p = problem_;
  for (const TensorView& host : {p.x.values, p.x.scales, p.routes.ids, p.routes.weights, p.add, p.out}) {
    if (!host.present() || host.elements() == 0) continue;
    const Tensor& before = owner_of(host);
    const Tensor after = copy_to(mirrors_.at(before.view().data), Device::cpu());
    if (host.data == p.out.data) copy(p.out, rebase(p.out, before, after));
    if (::testing::AssertionResult same = same_bits(after, before); !same) {
      return same << " of " << (host.data == p.out.data ? "the buffer around out" : "an input") << ": "
                  << p.description;
    }
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult agrees(const Problem& problem, const TensorView& actual, const reference::Expected& expected,
                                  const reference::Sample& sample) {
  const reference::Matrix values = reference::read(actual, sample);
  const reference::Comparison comparison = reference::compare(values, expected, problem.bounds());
  if (comparison.passed) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << problem.description << "\n  "
                                       << report(problem, values, expected, comparison, sample);
}

::testing::AssertionResult matches(const Problem& problem, const reference::Expected& expected, Device device,
                                   const RunOptions& options) {
  std::vector<int> budgets{options.max_sms};
  if (device.is_cuda()) budgets.insert(budgets.end(), options.more_budgets.begin(), options.more_budgets.end());
  int budget = budgets.front();
  try {
    Runner runner(problem, device, options);
    for (std::size_t i = 0; i < budgets.size(); ++i) {
      runner.options.launch.max_sms = budget = budgets[i];
      if (i > 0) copy(problem.out, runner.out);
      ::testing::AssertionResult verdict = agrees(problem, runner.run(), expected);
      if (!verdict) return verdict << "; max_sms=" << budget;
    }
    return runner.left_the_rest_alone();
  } catch (const std::exception& error) {
    return ::testing::AssertionFailure() << problem.description << "\n  max_sms=" << budget
                                         << " threw: " << error.what();
  }
}

::testing::AssertionResult meets_contract(const Problem& problem, Device device, const RunOptions& options) {
  return matches(problem, problem.expected(), device, options);
}

::testing::AssertionResult meets_contract(const Case& c, Device device, const RunOptions& options) {
  return meets_contract(make_problem(c), device, options);
}

}  // namespace moefuse::test
