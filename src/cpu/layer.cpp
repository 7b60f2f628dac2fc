#include "cpu/layer.hpp"

#include <algorithm>
#include <array>

#include "cpu/bank.hpp"
#include "cpu/operands.hpp"
#include "cpu/rows.hpp"

namespace moefuse::cpu {
namespace {

using backend::BankCall;
using backend::ForwardCall;

// Hands out consecutive parts of a workspace. Without one it only measures.
class Arena {
 public:
  explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  std::span<T> take(std::int64_t count) {
    const std::size_t offset = used_;
    used_ += round_up(count * sizeof(T), backend::kAlignment);
    return memory_ != nullptr ? std::span(reinterpret_cast<T*>(memory_ + offset), count) : std::span<T>();
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* memory_;
  std::size_t used_ = 0;
};

// What one bank needs while it runs.
struct BankRoom {
  BankRoom(const ExpertsConfig& config, std::int64_t tokens, std::int64_t routes, Arena& arena)
      : layout(config),
        plan{arena.take<Route>(routes), arena.take<Tile>(Plan::most_tiles(routes, config.experts))},
        inputs(arena.take<float>(tokens * layout.gate_up.cols)),
        intermediate(arena.take<float>(routes * layout.down.cols)) {}

  [[nodiscard]] std::span<float> input_row(std::int64_t token) const {
    return inputs.subspan(token * layout.gate_up.cols, layout.gate_up.cols);
  }

  Layout layout;
  Plan plan;
  std::span<float> inputs;
  std::span<float> intermediate;
};

// What lasts for a whole call. The banks run one after another, each in the part of the workspace behind this.
struct LayerRoom {
  LayerRoom(const backend::LayerShape& shape, Arena& arena)
      : slots(slots_per_token(shape)),
        hidden(shape.banks().front().config.hidden),
        targets(arena.take<Target>(std::int64_t{shape.tokens} * slots)),
        results(arena.take<float>(std::int64_t{shape.tokens} * slots * hidden)) {}

  int slots;
  int hidden;
  std::span<Target> targets;
  std::span<float> results;  // [tokens, slots, hidden], unwritten where a slot has no target
};

std::int64_t most_routes(const backend::LayerShape& shape, const BankCall& bank) {
  return std::int64_t{shape.tokens} * (bank.shared ? 1 : shape.top_k);
}

Threads threads_for(const Plan& plan, const ExpertsConfig& config, int cap) {
  return {std::ssize(plan.routes) * config.hidden * config.intermediate * 3, cap};
}

void run_layer_bank(const ForwardCall& call, const LayerRoom& layer, int index, Arena arena) {
  const BankCall& bank = call.banks()[index];
  const BankRoom room(bank.config, call.tokens, most_routes(call, bank), arena);
  const Plan plan = plan_bank(call, layer.targets, index, room.plan);
  const Threads threads = threads_for(plan, bank.config, call.max_sms);

  const Tokens tokens{.x = call.x, .scales = call.x_scales, .cols = call.cols};
  const Quantizer quantizer = Quantizer::for_input(bank.config.options, bank.config.precision());
  threads.for_each(call.tokens, [&](std::int64_t token) {
    const auto targets = layer.targets.subspan(token * layer.slots, layer.slots);
    if (std::any_of(targets.begin(), targets.end(), [&](Target target) { return target.bank == index; })) {
      input_operands(tokens, token, quantizer, room.input_row(token));
    }
  });
  const backend::MutableRows results{layer.results.data(), DType::kF32, layer.hidden};
  run_bank({bank, room.layout, plan, room.inputs.data(), room.intermediate.data(), results, call.cols}, threads);
}

void add_slots(const ForwardCall& call, const LayerRoom& layer, int token, std::array<int, 2> slots, int first_col,
               std::span<float> sums) {
  for (int slot = slots[0]; slot < slots[1]; ++slot) {
    const std::int64_t row = (std::int64_t{token} * layer.slots) + slot;
    const Target target = layer.targets[row];
    if (target.bank == Target::kNoBank) continue;
    const float weight = weights_its_input(call.banks()[target.bank]) ? 1 : slot_weight(call, token, slot, target);
    const float* values = &layer.results[(row * layer.hidden) + first_col];
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight * values[i];
  }
}

// Each piece of `add` is read before that piece of `out` is written, so the two may be one.
void combine(const ForwardCall& call, const LayerRoom& layer, int token) {
  constexpr int kPiece = 1024;
  std::array<float, kPiece> sum_storage;
  std::array<float, kPiece> added;
  for (int col = 0; col < call.cols; col += kPiece) {
    const std::span<float> sums = std::span(sum_storage).first(std::min(kPiece, call.cols - col));
    std::fill(sums.begin(), sums.end(), 0.0F);
    add_slots(call, layer, token, {0, call.top_k}, col, sums);
    for (float& sum : sums) sum *= call.scale;
    add_slots(call, layer, token, {call.top_k, layer.slots}, col, sums);
    if (call.add.data != nullptr) {
      load_row(call.add, token, col, std::span(added).first(sums.size()));
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += added[i];
    }
    store_row(call.out, token, col, sums);
  }
}

}  // namespace

std::size_t layer_workspace_bytes(const backend::LayerShape& shape) {
  Arena arena;
  const LayerRoom layer(shape, arena);
  std::size_t bytes = 0;
  for (const BankCall& bank : shape.banks()) {
    Arena rest = arena;
    const BankRoom room(bank.config, shape.tokens, most_routes(shape, bank), rest);
    bytes = std::max(bytes, rest.used());
  }
  return bytes;
}

void run_layer(const ForwardCall& call) {
  Arena arena(call.workspace);
  const LayerRoom layer(call, arena);
  find_targets(call, layer.targets);
  for (int bank = 0; bank < call.bank_count; ++bank) run_layer_bank(call, layer, bank, arena);
  // Nothing reads x any more, so out may be x.
  Threads(std::ssize(layer.results), call.max_sms).for_each(call.tokens, [&](std::int64_t token) {
    combine(call, layer, static_cast<int>(token));
  });
}

std::size_t groups_workspace_bytes(const ExpertsConfig& config, int rows) {
  Arena arena;
  const BankRoom room(config, rows, rows, arena);
  return arena.used();
}

void run_groups(const backend::GroupedCall& call) {
  const ExpertsConfig& config = call.bank.config;
  Arena arena(call.workspace);
  const BankRoom room(config, call.rows, call.rows, arena);
  const Plan plan = plan_groups(call, room.plan);
  const Threads threads = threads_for(plan, config, call.max_sms);

  const Tokens tokens{
      .x = call.x, .scales = call.x_scales, .cols = call.cols, .capacity = call.starts == nullptr ? call.capacity : 0};
  const Quantizer quantizer = Quantizer::for_input(config.options, config.precision());
  threads.for_each(std::ssize(plan.routes), [&](std::int64_t route) {
    const int row = plan.routes[route].token;
    input_operands(tokens, row, quantizer, room.input_row(row));
  });
  run_bank({call.bank, room.layout, plan, room.inputs.data(), room.intermediate.data(), call.out, call.cols}, threads);
}

}  // namespace moefuse::cpu
