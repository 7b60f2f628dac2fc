// Layers from checkpoints of every layout, whole and in shards, and checkpoints that are wrong.
#include "checkpoint/synthetic.hpp"
#include "support/device_test.hpp"

namespace moefuse::test {
namespace {

namespace fs = std::filesystem;

constexpr int kLayer = Synthetic::kLayer;
const std::string kExpert = "model.layers.1.mlp.experts.3.";

MOEFUSE_DEVICE_SUITE(CheckpointLoad);

reference::Bounds loosest_bounds(const MoE& layer) {
  reference::Bounds loosest;
  for (const Bank& bank : layer.parts().banks) {
    const reference::Bounds bounds = reference::bounds(bank.experts.config().precision());
    if (bounds.row > loosest.row) loosest = bounds;
  }
  return loosest;
}

TEST_P(CheckpointLoad, EveryLayoutMatchesTheOracle) {
  for (const Layout& layout : all_layouts()) {
    if (layout.routed_only) continue;
    SCOPED_TRACE(layout.name);
    const Synthetic model(layout);
    const MoE layer = MoE::from_checkpoint(model.path(), kLayer, {.device = device()});
    fs::resize_file(model.path() / "model.safetensors", 0);  // a loaded layer owns all that it reads
    EXPECT_TRUE(within(model.run(layer), model.expected(), loosest_bounds(layer)));
  }
}

TEST_P(CheckpointLoad, ExpertsMayStoreTheirScalesInDifferentTypes) {
  Layout layout = layout_named("qwen3_fp8");
  layout.storage.resize(4, layout.storage[0]);
  layout.storage[2].scale_type = DType::kBF16;
  layout.storage[3].scale_type = DType::kF16;
  const Synthetic model(layout);
  const MoE layer = MoE::from_checkpoint(model.path(), kLayer, {.device = device()});
  EXPECT_TRUE(within(model.run(layer), model.expected(), reference::bounds(Precision::kFP8)));
}

TEST_P(CheckpointLoad, RoutedExpertsLoadWhereAWholeLayerCannot) {
  for (const Layout& layout : all_layouts()) {
    if (!layout.routed_only) continue;
    SCOPED_TRACE(layout.name);
    const Synthetic model(layout);
    const Checkpoint checkpoint(model.path());
    EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.load(kLayer); }, {"config.json", "routed experts"}));

    const RoutedBanks routed = checkpoint.load_routed(kLayer, {.device = device()});
    const Tensor out(DType::kF32, model.x.view().sizes(), device());
    forward(routed.banks, {.values = copy_to(model.x, device())},
            {.ids = copy_to(model.routing.ids, device()), .weights = copy_to(model.routing.weights, device())}, out);
    EXPECT_TRUE(within(out, model.expected(), reference::bounds(Precision::kBF16)));
  }
}

TEST_P(CheckpointLoad, Nvfp4ActivationsUseTheCalibratedScales) {
  for (const char* name : {"qwen3_ct_nvfp4", "glm_moe_dsa_modelopt"}) {
    SCOPED_TRACE(name);
    const Synthetic model(layout_named(name));
    const MoE layer = MoE::from_checkpoint(model.path(), kLayer, {.device = device(), .precision = Precision::kNVFP4});
    EXPECT_EQ(layer.parts().banks[0].experts.config().options.input_scale, 0x1p-8F);
    EXPECT_TRUE(within(model.run(layer), model.expected(Precision::kNVFP4), reference::bounds(Precision::kNVFP4)));
  }
}

Tensor sum_of_ranks(const Synthetic& model, LoadOptions options, int expert_ranks, int tensor_ranks) {
  const Checkpoint checkpoint(model.path());
  Tensor sum = zeros(DType::kF32, {Synthetic::kTokens, checkpoint.info().hidden});
  const std::span<float> total = sum.values<float>();
  for (int rank = 0; rank < expert_ranks * tensor_ranks; ++rank) {
    options.expert_parallel = {rank / tensor_ranks, expert_ranks};
    options.tensor_parallel = {rank % tensor_ranks, tensor_ranks};
    const Tensor part = model.run(checkpoint.load(kLayer, options));
    std::ranges::transform(total, part.values<float>(), total.begin(), std::plus());
  }
  return sum;
}

// Neither 4 nor 5 divides the experts or the groups, and 5 cuts FP8 blocks off the multiples of 32.
TEST_P(CheckpointLoad, ShardsSumToTheWholeLayer) {
  for (const Layout& layout : all_layouts()) {
    if (layout.routed_only || layout.storage[0].format == Format::kF16) continue;
    const Synthetic model(layout);
    const reference::Expected whole = model.expected(Precision::kBF16);
    for (const auto& [experts, tensors] : {std::pair{4, 1}, {1, 5}, {5, 3}}) {
      SCOPED_TRACE(fmt::format("{}, {} x {} ranks", layout.name, experts, tensors));
      const Tensor sum = sum_of_ranks(model, {.device = device(), .precision = Precision::kBF16}, experts, tensors);
      EXPECT_TRUE(within(sum, whole, reference::bounds(Precision::kBF16)));
    }
  }
}

// A cut changes which activations share a scale, so only the unquantized layer is a common reference.
TEST_P(CheckpointLoad, Fp8ShardsMayCutScaleBlocks) {
  const Synthetic model(layout_named("qwen3_fp8"));
  const reference::Comparison result = reference::compare(
      reference::read(sum_of_ranks(model, {.device = device()}, 1, 5)), model.expected(Precision::kBF16), {});
  EXPECT_LT(result.whole, reference::kFp8LayerBound);
}

TEST_P(CheckpointLoad, ANaNIsTracedToItsTensor) {
  for (const auto& [layout, tensor] : {std::pair{"qwen3", kExpert + "down_proj.weight"},
                                       {"qwen3", "model.layers.1.mlp.gate.weight"},
                                       {"qwen3_fp8", kExpert + "gate_proj.weight_scale_inv"},
                                       {"qwen3_fp8", kExpert + "gate_proj.weight"},
                                       {"qwen3_modelopt", kExpert + "down_proj.weight_scale"},
                                       {"qwen3_modelopt", kExpert + "up_proj.weight_scale_2"},
                                       {"deepseek_v4_mxfp4", "layers.1.ffn.experts.5.w2.scale"},
                                       {"gpt_oss_stacked", "model.layers.1.mlp.experts.down_proj_bias"}}) {
    const Synthetic model(layout_named(layout));
    const TensorView& view = model.tensors.at(tensor);
    std::fill_n(static_cast<std::uint8_t*>(writable(view).data), size_of(view.dtype), kPoison);
    model.save();
    EXPECT_TRUE(refuses([&] { MoE::from_checkpoint(model.path(), kLayer, {.device = device()}); },
                        {"model.safetensors", '"' + tensor + '"', "NaN"}));
  }
}

std::function<void()> loading(const Scratch& model, const LoadOptions& options = {}, int layer = kLayer) {
  return [=, &model] { MoE::from_checkpoint(model.path(), layer, options); };
}

TEST(CheckpointInfo, AgreesWithWhatIsLoaded) {
  for (const Layout& layout : all_layouts()) {
    SCOPED_TRACE(layout.name);
    const Synthetic model(layout);
    const Checkpoint checkpoint(model.path());
    EXPECT_EQ(checkpoint.block_name(kLayer), layout.block);
    const std::vector<BankInfo>& described = checkpoint.layer(kLayer).banks;
    const LayerWeights weights = checkpoint.weights(kLayer);
    ASSERT_EQ(described.size(), weights.banks.size());
    const auto facts = [](const auto& bank) {
      const ExpertsConfig& c = bank.config;
      return std::tuple(bank.shared, c.format, c.experts, c.hidden, c.intermediate, c.has_bias, c.precision(),
                        c.options.power_of_two_scales);
    };
    for (const BankWeights& bank : weights.banks) {
      EXPECT_TRUE(std::ranges::any_of(described, [&](const BankInfo& info) { return facts(info) == facts(bank); }));
    }
  }
}

TEST(CheckpointInfo, ListsTheOtherQuantizedLinears) {
  Layout layout = layout_named("glm_moe_dsa_modelopt");
  for (const char* name : {"qwen3_modelopt", "qwen3_ct_mxfp4", "qwen3_fp8"}) {
    layout.shared_storage = layout_named(name).storage[0];
    const Synthetic model(layout);
    const std::vector<QuantizedLinear> linears = Checkpoint(model.path()).quantized_linears();
    ASSERT_EQ(linears.size(), 3) << name;
    EXPECT_EQ(linears[0].module, "model.layers.1.mlp.shared_experts.down_proj");
    EXPECT_EQ(linears[0].tensors.size(), layout.shared_storage.format == Format::kNVFP4 ? 4 : 2);
    EXPECT_TRUE(same_bits(dequantize(linears[0].weights), dequantize(model.banks.back().weights.down))) << name;
  }
}

TEST(CheckpointMemory, ComesFromTheCallersAllocator) {
  const Synthetic model(layout_named("glm_moe_dsa_hybrid"));
  std::vector<const void*> given;
  const MoE layer = Checkpoint(model.path()).load(kLayer, {}, [&](DType dtype, auto shape, Device device) {
    Tensor tensor(dtype, shape, device);
    given.push_back(tensor.view().data);
    return tensor;
  });
  std::vector<const void*> used{layer.parts().projection.weight.data, layer.parts().router.tables().bias.data};
  for (const Bank& bank : layer.parts().banks) {
    used.push_back(bank.experts.packed().data);
    if (!bank.shared) used.push_back(bank.placement.expert_map.data);
  }
  EXPECT_TRUE(std::ranges::is_permutation(given, used));
  EXPECT_TRUE(within(model.run(layer), model.expected(), reference::bounds(Precision::kBF16)));
}

TEST(CheckpointShards, ARankNeedsOnlyItsOwnFiles) {
  const Synthetic model(layout_named("glm4_moe"));
  const LoadOptions rank{.expert_parallel = {1, 4}};
  const Tensor before = model.run(MoE::from_checkpoint(model.path(), kLayer, rank));
  model.save(true);
  for (const int expert : {0, 1, 4, 5}) fs::remove(model.path() / fmt::format("expert-{}.safetensors", expert));

  const Checkpoint checkpoint(model.path());
  EXPECT_EQ(checkpoint.files(kLayer, rank.expert_parallel),
            (std::vector<std::string>{"expert-2.safetensors", "expert-3.safetensors", "rest.safetensors"}));
  EXPECT_EQ(checkpoint.files(kLayer).size(), 7);
  EXPECT_EQ(checkpoint.files(), checkpoint.files(kLayer));
  EXPECT_TRUE(same_bits(model.run(checkpoint.load(kLayer, rank)), before));
  EXPECT_TRUE(refuses(loading(model), {"expert-0.safetensors", "is missing", "experts.0.gate_proj.weight"}));
}

TEST(CheckpointShards, LoadWithoutAnIndexAndThroughLinks) {
  const Synthetic model(layout_named("qwen3"));
  const Tensor before = model.run(MoE::from_checkpoint(model.path(), kLayer));
  model.save(true);
  const Scratch snapshot;
  for (const std::string& name : model.names()) fs::create_symlink(model.path() / name, snapshot.path() / name);
  EXPECT_TRUE(same_bits(model.run(MoE::from_checkpoint(snapshot.path(), kLayer)), before));

  fs::remove(snapshot.path() / "model.safetensors.index.json");
  snapshot.write("._rest.safetensors", "what macOS leaves");
  EXPECT_TRUE(same_bits(model.run(MoE::from_checkpoint(snapshot.path(), kLayer)), before));
  fs::copy(model.path() / "rest.safetensors", snapshot.path() / "twin.safetensors");
  EXPECT_TRUE(refuses(loading(snapshot), {"twin.safetensors", "rest.safetensors", "no index"}));
}

TEST(CheckpointShards, LongIndexesAndHeadersAreReadWhole) {
  const Synthetic model(layout_named("qwen3"));
  constexpr int kCount = 20000;
  const Tensor one = zeros(DType::kU8, {1});
  std::vector<NamedTensor> tensors;
  std::string members;
  for (int i = 0; i < kCount; ++i) {
    if (i % 4 == 0) tensors.push_back({fmt::format("a,{{{}", i), one});
    members += fmt::format(R"({}"a,{{{}": "{}")", i == 0 ? "" : ",", i, i);
  }
  write_safetensors(model.path() / "long", tensors);
  EXPECT_EQ(Safetensors(model.path() / "long").names().size(), tensors.size());

  fs::remove(model.path() / "model.safetensors");
  const std::string index = fmt::format(R"({{"metadata": {{{0}}}, "weight_map": {{{0}}}, "more": [1, 2]}})", members);
  model.write("model.safetensors.index.json", index);
  EXPECT_EQ(Checkpoint(model.path()).files().size(), kCount);
  model.write("model.safetensors.index.json", index.substr(0, index.size() - 100));
  EXPECT_TRUE(refuses(loading(model), {"index.json", "not valid"}));
}

TEST(CheckpointShards, WeightsMayArriveAfterOpening) {
  const Synthetic model(layout_named("qwen3"));
  fs::remove(model.path() / "model.safetensors");
  const Checkpoint checkpoint(model.path());
  EXPECT_EQ(checkpoint.files(kLayer), std::vector<std::string>{"model.safetensors"});
  EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.weights(kLayer); }, {"has no weights"}));
  model.save();
  EXPECT_EQ(checkpoint.weights(kLayer).banks[0].ids.size(), Synthetic::kExperts);
}

TEST(CheckpointShards, AnIndexCannotLeaveTheFolder) {
  const Synthetic model(layout_named("qwen3"));
  model.save(true);
  for (const char* file : {"../a.safetensors", "/tmp/a.safetensors", "a/../../b", "..", "", "a\\u0000b"}) {
    model.write("model.safetensors.index.json", fmt::format(R"({{"weight_map": {{"w": "{}"}}}})", file));
    EXPECT_TRUE(refuses(loading(model), {"index.json", "weight_map.w", "inside the checkpoint's folder"})) << file;
  }
}

TEST(CheckpointErrors, EveryMissingTensorIsNamed) {
  for (const char* name :
       {"qwen3_modelopt", "deepseek_v4_hashed", "gpt_oss_stacked_mxfp4", "qwen3_5_square", "glm4_moe"}) {
    Synthetic model(layout_named(name));
    const auto all = model.tensors;
    for (const auto& [tensor, view] : all) {
      const bool other_expert = tensor.find(".experts.") != std::string::npos &&
                                tensor.find(".experts.3.") == std::string::npos && !layout_named(name).stacked;
      if (other_expert || tensor.ends_with("input_scale") || tensor.find("embed") != std::string::npos) continue;
      model.tensors = all;
      model.tensors.erase(tensor);
      model.save();
      EXPECT_TRUE(refuses(loading(model), {"model.safetensors", "has no tensor", '"' + tensor + '"'}));
    }
  }
}

TEST(CheckpointErrors, AWrongTensorIsNamedWithWhatWouldDo) {
  struct Change {
    std::string layout;
    std::string tensor;
    DType dtype;
    Shape shape;
    std::string says;
  };
  for (const Change& change : std::vector<Change>{
           {"qwen3", kExpert + "up_proj.weight", DType::kBF16, {128, 192}, "is BF16 [128, 192]; expected [192, 128]"},
           {"qwen3", kExpert + "up_proj.weight", DType::kF32, {192, 128}, "without rounding"},
           {"qwen3", kExpert + "down_proj.weight", DType::kF16, {128, 192}, "one format"},
           {"qwen3", kExpert + "up_proj.weight", DType::kI32, {192, 16}, "int4"},
           {"qwen3", "model.layers.1.mlp.gate.weight", DType::kBF16, {5, 128}, "[6, 128]"},
           {"qwen3_fp8", kExpert + "up_proj.weight_scale_inv", DType::kF32, {1, 2}, "[2, 1]"},
           {"qwen3_modelopt", kExpert + "up_proj.weight_scale", DType::kE4M3, {192, 4}, "[192, 8]"},
           {"qwen3_modelopt", kExpert + "up_proj.weight_scale_2", DType::kF32, {2}, "one F32"},
           {"qwen3_ct_nvfp4", kExpert + "up_proj.weight_global_scale", DType::kF32, {1}, "is 0"},
           {"deepseek_v4_hashed", "layers.1.ffn.gate.tid2eid", DType::kI64, {11, 3}, "[vocabulary, 2]"},
           {"granite",
            "model.layers.1.block_sparse_moe.input_linear.weight",
            DType::kBF16,
            {5, 384, 128},
            "[6, 384, 128]"}}) {
    Synthetic model(layout_named(change.layout));
    const Tensor wrong = zeros(change.dtype, change.shape);
    model.tensors.at(change.tensor) = wrong;
    model.save();
    EXPECT_TRUE(refuses(loading(model), {"model.safetensors", change.tensor, change.says}));
  }
}

TEST(CheckpointErrors, ThreeBitCodesNeedTheHybridsMarker) {
  Layout layout = layout_named("qwen3_modelopt");
  layout.storage = {layout_named("glm_moe_dsa_hybrid").storage[0]};
  const Synthetic model(layout);
  EXPECT_TRUE(refuses(loading(model), {"weight_packed", "hybrid_bit_map"}));
}

TEST(CheckpointErrors, BadOptionsAreNamed) {
  const Synthetic model(layout_named("glm_moe_dsa_modelopt"));
  using Invalid = std::invalid_argument;
  EXPECT_TRUE(refuses<Invalid>(loading(model, {}, 0), {"layer is 0", "MoE layers: 1"}));
  EXPECT_TRUE(refuses<Invalid>(loading(model, {.expert_parallel = {2, 2}}), {"expert_parallel", "rank 2 of 2"}));
  EXPECT_TRUE(refuses<Invalid>(loading(model, {.expert_parallel = {0, 7}}), {"expert_parallel", "at most 6"}));
  EXPECT_TRUE(refuses<Invalid>(loading(model, {.tensor_parallel = {0, 0}}), {"tensor_parallel", "rank 0 of 0"}));
  EXPECT_TRUE(refuses<Invalid>(loading(model, {.tensor_parallel = {0, 13}}), {"tensor_parallel", "at most 12"}));
  EXPECT_TRUE(refuses<Invalid>(loading(model, {.precision = Precision::kFP8}), {"precision", "fp8", "nvfp4"}));
}

}  // namespace
}  // namespace moefuse::test
