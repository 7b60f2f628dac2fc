// The CPU's side of the back-end interface.
#include "backend/backend.hpp"
#include "cpu/layer.hpp"
#include "cpu/layout.hpp"
#include "cpu/operands.hpp"
#include "cpu/pack.hpp"
#include "cpu/threads.hpp"

namespace moefuse::backend {
namespace {

class CpuExperts final : public ExpertsBackend {
 public:
  [[nodiscard]] std::size_t packed_bytes(const ExpertsConfig& config) const override {
    return cpu::Layout(config).expert_bytes;
  }
  void pack(const PackCall& call, Queue /*queue*/) const override { cpu::pack_experts(call); }

  [[nodiscard]] std::size_t workspace_bytes(const LayerShape& shape) const override {
    return cpu::layer_workspace_bytes(shape);
  }
  void forward(const ForwardCall& call, Queue /*queue*/) const override { cpu::run_layer(call); }

  [[nodiscard]] std::size_t grouped_workspace_bytes(const ExpertsConfig& config, int rows) const override {
    return cpu::groups_workspace_bytes(config, rows);
  }
  void forward_grouped(const GroupedCall& call, Queue /*queue*/) const override { cpu::run_groups(call); }

  void round_activations(const RoundCall& call, Queue /*queue*/) const override {
    const cpu::Tokens tokens{.x = call.x, .cols = call.cols};
    const auto quantizer = cpu::Quantizer::for_input(call.options, *call.options.precision);
    cpu::Threads(std::int64_t{call.tokens} * call.cols, 0).for_each(call.tokens, [&](std::int64_t token) {
      cpu::input_operands(tokens, token, quantizer, std::span(call.out + (token * call.cols), call.cols));
    });
  }
};

}  // namespace

const ExpertsBackend& cpu_experts() {
  static const CpuExperts kExperts;
  return kExperts;
}

}  // namespace moefuse::backend
