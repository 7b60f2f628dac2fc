// NVFP4 weights with NVFP4 activations (W4A4), at the widths of DeepSeek-V4-Pro. The activations' global scales are
// either calibrated, as ModelOpt ships them, or found for each token on the device.
#include "example.hpp"
#include "moefuse/router.hpp"

using namespace example;

constexpr int kExperts = 16;
constexpr int kTopK = 6;

// Calibration records the largest magnitude that it saw, over the largest that E2M1 times E4M3 can hold.
constexpr float calibrated_scale(float largest) { return largest / (6 * 448); }

static bool run(Device device) {
  const int hidden = device.is_cuda() ? 7168 : 448;
  const int intermediate = device.is_cuda() ? 3072 : 192;
  const int tokens = device.is_cuda() ? 256 : 32;

  Random random(device);
  const RandomExperts matrices(random, Format::kNVFP4, kExperts, hidden, intermediate);
  const Tensor x = random.tensor(DType::kBF16, {tokens, hidden});
  const Tensor out(DType::kBF16, {tokens, hidden}, device);
  const RouteBuffers chosen(tokens, kTopK, device);
  Router({.top_k = kTopK}).route(random.tensor(DType::kF32, {tokens, kExperts}), {chosen.ids, chosen.weights});
  const Routes routes{.ids = chosen.ids, .weights = chosen.weights};
  const std::vector<float> down_input_scales(kExperts, calibrated_scale(20));

  bool passed = true;
  for (const bool calibrated : {true, false}) {
    ExpertWeights weights = matrices.view();
    ExpertsOptions options{.precision = Precision::kNVFP4};
    if (calibrated) {
      options.input_scale = calibrated_scale(6);
      weights.down_input_scale = TensorView::dense(down_input_scales.data(), DType::kF32, {kExperts});
    }
    const Experts experts(weights, options);
    const Tensor workspace = bytes(experts.workspace_bytes(tokens, kTopK), device);

    const double time = median_microseconds(device, [&](Stream stream) {
      experts.forward({.values = x}, routes, out, {.launch = {.workspace = workspace, .stream = stream}});
    });

    const reference::Bank bank{.weights = weights, .options = options};
    const auto sample = reference::spread_sample(tokens, 8);
    const auto expected = reference::forward({&bank, 1}, {.values = x}, routes, {.sample = sample});
    std::printf("  %-10s", calibrated ? "calibrated" : "dynamic");
    passed = report(out, sample, expected, Precision::kNVFP4, time) && passed;
  }
  return passed;
}

int main() { return on_every_device(run); }
