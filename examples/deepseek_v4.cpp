// One of eight expert-parallel ranks of DeepSeek-V4-Flash, called as SGLang calls it: MXFP4 weights, a clamped SwiGLU,
// ids packed with their weights, and the routed scale and the shared expert's output fused into the sum.
#include "example.hpp"
#include "moefuse/router.hpp"

using namespace example;

constexpr int kExperts = 256;
constexpr int kLocalExperts = 32;
constexpr int kFirstExpert = 64;
constexpr int kTopK = 6;
constexpr float kRoutedScale = 1.5F;

// What the serving engine hands over: I32 [T, k], each an id above the BF16 bits of its weight.
static Tensor packed_routes(int tokens) {
  const Tensor logits = Random(Device::cpu()).tensor(DType::kF32, {tokens, kExperts});
  const RouteBuffers chosen(tokens, kTopK, Device::cpu());
  Router({.top_k = kTopK, .scoring = Scoring::kSqrtSoftplus}).route(logits, {chosen.ids, chosen.weights});

  const Tensor weights = convert(chosen.weights, DType::kBF16);
  const auto ids = chosen.ids.values<std::int32_t>();
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = (ids[i] << 16) | weights.values<std::uint16_t>()[i];
  return chosen.ids;
}

static bool run(Device device) {
  const int hidden = device.is_cuda() ? 4096 : 256;
  const int intermediate = device.is_cuda() ? 2048 : 128;
  const int tokens = device.is_cuda() ? 512 : 64;

  Random random(device);
  // The gain makes the products large enough to reach the clamp.
  const RandomExperts weights(random, Format::kMXFP4, kLocalExperts, hidden, intermediate, /*gain=*/5);
  const ExpertsOptions options{.activation = {.limit = 10}, .precision = Precision::kFP8, .power_of_two_scales = true};
  const Experts experts(weights.view(), options);

  const Tensor x = random.tensor(DType::kBF16, {tokens, hidden});
  const Tensor shared_output = random.tensor(DType::kBF16, {tokens, hidden});
  const Tensor ids = copy_to(packed_routes(tokens), device);
  const Tensor out(DType::kBF16, {tokens, hidden}, device);
  const Tensor workspace = bytes(experts.workspace_bytes(tokens, kTopK), device);
  const Placement placement{.first_expert = kFirstExpert};  // the other ranks' ids count for nothing here

  const double time = median_microseconds(device, [&](Stream stream) {
    experts.forward({.values = x}, {.ids = ids}, out,
                    {.scale = kRoutedScale, .add = shared_output, .launch = {.workspace = workspace, .stream = stream}},
                    placement);
  });

  const reference::Bank bank{.weights = weights.view(), .options = options, .placement = placement};
  const auto sample = reference::spread_sample(tokens, 32);
  const auto expected = reference::forward({&bank, 1}, {.values = x}, {.ids = ids},
                                           {.scale = kRoutedScale, .add = shared_output, .sample = sample});
  return report(out, sample, expected, Precision::kFP8, time);
}

int main() { return on_every_device(run); }
