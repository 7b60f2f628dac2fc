// FlashInfer-Bench's moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e32_h7168_i2048: one of eight expert-parallel ranks
// of DeepSeek-V3. It runs the benchmark's 19 workloads, on random logits, and judges them by the contest's rule.
#include <array>

#include "example.hpp"
#include "moefuse/router.hpp"

using namespace example;

constexpr int kExperts = 256;
constexpr int kLocalExperts = 32;
constexpr int kTopK = 8;
constexpr int kBlock = 128;

// The benchmark's ten arguments, in its order.
struct Arguments {
  TensorView routing_logits;       // F32 [T, 256]
  TensorView routing_bias;         // BF16 [256]
  TensorView hidden_states;        // E4M3 [T, H]
  TensorView hidden_states_scale;  // F32 [H/128, T]
  TensorView gemm1_weights;        // E4M3 [32, 2I, H], up before gate
  TensorView gemm1_weights_scale;  // F32 [32, 2I/128, H/128]
  TensorView gemm2_weights;        // E4M3 [32, H, I]
  TensorView gemm2_weights_scale;  // F32 [32, H/128, I/128]
  int local_expert_offset = 0;
  float routed_scaling_factor = 2.5F;

  // Views alone turn them into moefuse's terms.
  [[nodiscard]] ExpertWeights weights() const {
    const Quantized fused{.format = Format::kFP8, .data = gemm1_weights, .scales = gemm1_weights_scale};
    const auto [gate, up] = split_gate_up(fused, GateUpOrder::kUpFirst);
    return {
        .gate = gate, .up = up, .down = {.format = Format::kFP8, .data = gemm2_weights, .scales = gemm2_weights_scale}};
  }
  [[nodiscard]] Input input() const {
    return {.values = hidden_states, .scales = hidden_states_scale.transposed(0, 1)};
  }
  [[nodiscard]] Placement placement() const { return {.first_expert = local_expert_offset}; }
  [[nodiscard]] RouterConfig router() const {
    return {.top_k = kTopK, .scoring = Scoring::kSigmoid, .groups = 8, .top_groups = 4, .scale = routed_scaling_factor};
  }
};

// The contest fails an element that is off by both more than 1 and more than 30%, and a run that matches under 90%.
static double matched_share(const reference::Matrix& actual, const reference::Matrix& expected) {
  double matched = 0;
  for (std::size_t i = 0; i < actual.values().size(); ++i) {
    const double error = std::abs(actual.values()[i] - expected.values()[i]);
    matched += error <= 1 || error <= 0.3 * std::abs(expected.values()[i]) ? 1 : 0;
  }
  return matched / static_cast<double>(actual.values().size());
}

// Some of the tokens that reach this rank. The others' rows are zero, and would flatter the result.
static reference::Sample live_sample(const reference::Routing& routing, int offset) {
  const auto ids = routing.ids.values<std::int32_t>();
  const auto is_local = [&](int id) { return id >= offset && id < offset + kLocalExperts; };
  reference::Sample live;
  for (std::int64_t token = 0; token * kTopK < std::ssize(ids); ++token) {
    if (std::ranges::any_of(ids.subspan(token * kTopK, kTopK), is_local)) live.push_back(token);
  }
  reference::Sample sample = reference::spread_sample(std::ssize(live), 8);
  for (std::int64_t& token : sample) token = live[token];
  return sample;
}

static bool run_workload(const Experts& experts, const Arguments& arguments) {
  const Device device = experts.device();
  const int tokens = static_cast<int>(arguments.hidden_states.shape[0]);
  const Tensor bias = convert(arguments.routing_bias, DType::kF32);
  const Router router(arguments.router(), {.bias = bias});
  const RouteBuffers chosen(tokens, kTopK, device);
  const Tensor workspace = bytes(experts.workspace_bytes(tokens, kTopK), device);
  const Tensor output(DType::kBF16, arguments.hidden_states.sizes(), device);

  const double time = median_microseconds(device, [&](Stream stream) {
    router.route(arguments.routing_logits, {chosen.ids, chosen.weights}, {}, stream);
    experts.forward(arguments.input(), {chosen.ids, chosen.weights}, output,
                    {.launch = {.workspace = workspace, .stream = stream}}, arguments.placement());
  });

  // Like the benchmark's own reference, the oracle leaves the intermediate unquantized.
  const reference::Bank bank{.weights = arguments.weights(), .placement = arguments.placement()};
  const auto routing = reference::route(reference::read(arguments.routing_logits), router.config(), router.tables());
  const auto sample = live_sample(routing, arguments.local_expert_offset);
  const auto expected = reference::forward({&bank, 1}, arguments.input(), routing.routes(),
                                           {.sample = sample, .quantize_activations = false});
  const reference::Matrix actual = reference::read(output, sample);
  const double matched = matched_share(actual, expected.values);
  const double error = reference::compare(actual, expected, {}).whole;
  const bool passed = matched >= 0.9 && error <= reference::kFp8LayerBound;
  std::printf("  %5d tokens  offset %3d  %9.1f us  matched %.3f  relative L2 error %.4f  %s\n", tokens,
              arguments.local_expert_offset, time, matched, error, passed ? "ok" : "WRONG");
  return passed;
}

struct Workload {
  int tokens;
  int offset;
};

constexpr auto kWorkloads = std::to_array<Workload>({{1, 32},
                                                     {7, 192},
                                                     {14, 0},
                                                     {15, 32},
                                                     {16, 224},
                                                     {32, 32},
                                                     {52, 160},
                                                     {53, 32},
                                                     {54, 128},
                                                     {55, 128},
                                                     {56, 64},
                                                     {57, 96},
                                                     {58, 64},
                                                     {59, 160},
                                                     {62, 96},
                                                     {80, 96},
                                                     {901, 96},
                                                     {11948, 128},
                                                     {14107, 32}});

// The benchmark draws values and scales from N(0, 1), so half of its scales are negative. Quantizing spreads values
// over E4M3's range, with a deviation near 112, and the scales here are as much smaller.
constexpr float kScaleDeviation = 1.0F / 112;

static bool run(Device device) {
  const int hidden = device.is_cuda() ? 7168 : 256;
  const int intermediate = device.is_cuda() ? 2048 : 128;

  Random random(device);
  const auto values = [&](int experts, int rows, int cols) {
    return random.weights(Format::kFP8, experts, rows, cols).data;
  };
  const auto scales = [&](std::initializer_list<std::int64_t> shape) {
    return random.tensor(DType::kF32, shape, kScaleDeviation);
  };
  const Tensor bias = random.tensor(DType::kBF16, {kExperts}, 0.02F);
  const Tensor gemm1 = values(kLocalExperts, 2 * intermediate, hidden);
  const Tensor gemm1_scale = scales({kLocalExperts, 2 * intermediate / kBlock, hidden / kBlock});
  const Tensor gemm2 = values(kLocalExperts, hidden, intermediate);
  const Tensor gemm2_scale = scales({kLocalExperts, hidden / kBlock, intermediate / kBlock});
  Arguments arguments{.routing_bias = bias,
                      .gemm1_weights = gemm1,
                      .gemm1_weights_scale = gemm1_scale,
                      .gemm2_weights = gemm2,
                      .gemm2_weights_scale = gemm2_scale};
  const Experts experts(arguments.weights());  // packed once, outside the timed call

  bool passed = true;
  for (const auto [tokens, offset] : kWorkloads) {
    if (!device.is_cuda() && tokens > 1000) continue;
    const Tensor logits = random.tensor(DType::kF32, {tokens, kExperts});
    const Tensor x = values(1, tokens, hidden);
    const Tensor x_scale = scales({hidden / kBlock, tokens});
    arguments.routing_logits = logits;
    arguments.hidden_states = TensorView::dense(x.view().data, DType::kE4M3, {tokens, hidden}, device);
    arguments.hidden_states_scale = x_scale;
    arguments.local_expert_offset = offset;
    passed = run_workload(experts, arguments) && passed;
  }
  return passed;
}

int main() { return on_every_device(run); }
