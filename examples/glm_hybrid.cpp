// A whole layer of the GLM-5.2 hybrid in one call: its router, 64 experts kept in NVFP4, 192 in NF3, and a BF16 shared
// expert. Each of the three is a bank.
#include "example.hpp"
#include "moefuse/moe.hpp"

using namespace example;

constexpr int kExperts = 256;
constexpr int kKeptExperts = 64;

// Each id's place in the NVFP4 bank or the NF3 bank, or -1. A checkpoint lists the kept ids; here every fourth is one.
static Tensor expert_map(bool kept, Device device) {
  const Tensor map(DType::kI32, {kExperts});
  int next = 0;
  for (int id = 0; id < kExperts; ++id) map.values<std::int32_t>()[id] = (id % 4 == 0) == kept ? next++ : -1;
  return copy_to(map, device);
}

static bool run(Device device) {
  const int hidden = device.is_cuda() ? 6144 : 128;
  const int intermediate = device.is_cuda() ? 2048 : 128;
  const int tokens = device.is_cuda() ? 64 : 16;

  Random random(device);
  const RandomExperts nvfp4(random, Format::kNVFP4, kKeptExperts, hidden, intermediate);
  const RandomExperts nf3(random, Format::kNF3, kExperts - kKeptExperts, hidden, intermediate);
  const RandomExperts shared(random, Format::kBF16, 1, hidden, intermediate);
  const Tensor nvfp4_map = expert_map(/*kept=*/true, device);
  const Tensor nf3_map = expert_map(/*kept=*/false, device);
  const Tensor router_weight = random.tensor(DType::kBF16, {kExperts, hidden}, 0.02F);
  const Tensor router_bias = random.tensor(DType::kF32, {kExperts}, 0.02F);

  const Projection projection{.weight = router_weight};
  const Router router({.top_k = 8, .scoring = Scoring::kSigmoid, .scale = 2.5F}, {.bias = router_bias});
  const MoE layer({.projection = projection,
                   .router = router,
                   .banks = {{.experts = Experts(nvfp4.view()), .placement = {.expert_map = nvfp4_map}},
                             {.experts = Experts(nf3.view()), .placement = {.expert_map = nf3_map}},
                             {.experts = Experts(shared.view()), .shared = true}}});

  const Tensor x = random.tensor(DType::kBF16, {tokens, hidden});
  const Tensor out(DType::kBF16, {tokens, hidden}, device);
  const Tensor workspace = bytes(layer.workspace_bytes(tokens), device);
  const double time = median_microseconds(
      device, [&](Stream stream) { layer.forward(x, out, {.launch = {.workspace = workspace, .stream = stream}}); });

  const std::vector<reference::Bank> banks = {{.weights = nvfp4.view(), .placement = {.expert_map = nvfp4_map}},
                                              {.weights = nf3.view(), .placement = {.expert_map = nf3_map}},
                                              {.weights = shared.view(), .shared = true}};
  const auto routing = reference::route(reference::router_logits(x, projection), router.config(), router.tables());
  const auto sample = reference::spread_sample(tokens, 5);
  const auto expected = reference::forward(banks, {.values = x}, routing.routes(), {.sample = sample});
  return report(out, sample, expected, Precision::kBF16, time);
}

int main() { return on_every_device(run); }
