// OLMoE's layer in FP16, step by step: logits, softmax top-8 of 64, experts. One workspace serves decode and prefill.
#include "example.hpp"
#include "moefuse/router.hpp"

using namespace example;

constexpr int kExperts = 64;
constexpr int kTopK = 8;

static bool run(Device device) {
  const int hidden = device.is_cuda() ? 2048 : 256;
  const int intermediate = device.is_cuda() ? 1024 : 128;
  const int prefill = device.is_cuda() ? 4096 : 64;

  Random random(device);
  const RandomExperts weights(random, Format::kF16, kExperts, hidden, intermediate);
  const Tensor router_weight = random.tensor(DType::kF16, {kExperts, hidden}, 0.02F);

  const Experts experts(weights.view());
  const Router router({.top_k = kTopK, .scoring = Scoring::kSoftmax, .normalize = false});
  // What is enough for many tokens is enough for fewer.
  const Tensor workspace = bytes(experts.workspace_bytes(prefill, kTopK), device);

  bool passed = true;
  for (const int tokens : {1, prefill}) {
    const Tensor x = random.tensor(DType::kF16, {tokens, hidden});
    const Tensor logits(DType::kF32, {tokens, kExperts}, device);
    const RouteBuffers chosen(tokens, kTopK, device);
    const Routes routes{.ids = chosen.ids, .weights = chosen.weights};
    const Tensor out(DType::kF16, {tokens, hidden}, device);

    const double time = median_microseconds(device, [&](Stream stream) {
      router_logits(x, {.weight = router_weight}, logits, stream);
      router.route(logits, {.ids = chosen.ids, .weights = chosen.weights}, {}, stream);
      experts.forward({.values = x}, routes, out, {.launch = {.workspace = workspace, .stream = stream}});
    });

    const reference::Bank bank{.weights = weights.view()};
    const auto routing = reference::route(reference::read(logits), router.config());
    const auto sample = reference::spread_sample(tokens, 32);
    const auto expected = reference::forward({&bank, 1}, {.values = x}, routing.routes(), {.sample = sample});
    passed = report(out, sample, expected, Precision::kF16, time) && passed;
  }
  return passed;
}

int main() { return on_every_device(run); }
