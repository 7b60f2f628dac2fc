// Published configs, and configs as other tools and people write them.
#include <map>

#include "checkpoint/synthetic.hpp"
#include "support/data_folder.hpp"

namespace moefuse::test {
namespace {

namespace fs = std::filesystem;

// "H I E k, router, shared I, MoE layers/layers, activation, banks of the last MoE layer"
std::string summary(const ModelInfo& info) {
  const LayerInfo& layer = info.layers.back();
  const RouterConfig& router = layer.router;
  std::string text = fmt::format("{} {} {} {}, {}", info.hidden, info.intermediate, info.experts, router.top_k,
                                 to_string(router.scoring));
  if (layer.router_bias) text += "+bias";
  if (router.groups > 1) text += fmt::format(" {}/{}", router.top_groups, router.groups);
  if (!router.normalize) text += " raw";
  if (router.scale != 1) text += fmt::format(" x{}", router.scale);
  if (const auto hashed = std::ranges::count(info.layers, true, &LayerInfo::hash_routed))
    text += fmt::format(" {} hashed", hashed);
  text += fmt::format(", {}{}, {}/{}, ", info.shared_intermediate, layer.shared_gate ? " gated" : "",
                      info.layers.size(), info.total_layers);

  const Activation& activation = info.activation;
  text += std::array{"swiglu", "step", "geglu", "geglu-tanh", "situ", "relu2"}.at(static_cast<int>(activation.kind));
  if (activation != Activation{.kind = activation.kind})
    text += fmt::format("({} {} {})", activation.alpha, activation.beta, activation.limit);
  text += ',';
  for (const BankInfo& bank : layer.banks) {
    const ExpertsConfig& config = bank.config;
    text += fmt::format(" {}:{}{}", to_string(config.format), to_string(config.precision()),
                        config.options.power_of_two_scales ? "^2" : "");
  }
  return text + (info.routed_only.empty() ? "" : " routed only") + (info.unsupported.empty() ? "" : " unsupported");
}

TEST(CheckpointConfig, PublishedModels) {
  const auto folder = find_data("configs");
  if (!folder) GTEST_SKIP() << "no real configs";
  const std::string v3 = "7168 2048 256 8, sigmoid+bias 4/8 x2.5, 2048, 58/61, swiglu, ";
  const std::string flash = "4096 2048 256 6, sqrt_softplus+bias x1.5 3 hashed, 2048, 43/43, swiglu(1 0 10), ";
  const std::string pro = "7168 3072 384 6, sqrt_softplus+bias x2.5 3 hashed, 3072, 61/61, swiglu(1 0 10), ";
  const std::string glm = "6144 2048 256 8, sigmoid+bias x2.5, 2048, 75/78, swiglu, ";
  const std::string kimi = "7168 2048 384 8, sigmoid+bias x2.827, 2048, 60/61, swiglu, ";
  const std::map<std::string, std::string> expected{
      {"DeepSeek-R1", v3 + "fp8:fp8 fp8:fp8"},
      {"DeepSeek-V3", v3 + "fp8:fp8 fp8:fp8"},
      {"DeepSeek-V3.1-NVFP4", v3 + "nvfp4:bf16 nvfp4:bf16"},
      {"DeepSeek-V3.2", v3 + "fp8:fp8^2 fp8:fp8^2"},
      {"DeepSeek-V4-Flash", flash + "mxfp4:fp8^2 fp8:fp8^2"},
      {"DeepSeek-V4-Flash-0731", flash + "mxfp4:fp8^2 fp8:fp8^2"},
      {"DeepSeek-V4-Flash-NVFP4", flash + "nvfp4:bf16 fp8:fp8^2"},
      {"DeepSeek-V4-Pro", pro + "mxfp4:fp8^2 fp8:fp8^2"},
      {"DeepSeek-V4-Pro-NVFP4", pro + "nvfp4:bf16 fp8:fp8^2"},
      {"GLM-5", glm + "bf16:bf16 bf16:bf16"},
      {"GLM-5.2", glm + "bf16:bf16 bf16:bf16"},
      {"GLM-5.2-NVFP4", glm + "nvfp4:bf16 bf16:bf16"},
      {"Kimi-K2-Instruct", kimi + "fp8:fp8 fp8:fp8"},
      {"Kimi-K2.5", kimi + "unsupported"},
      {"Kimi-K3", "3584 3072 896 16, sigmoid+bias, 6144, 92/93, situ(4 25 inf), mxfp4:bf16 routed only"},
      {"Llama-4-Scout-17B-16E-Instruct", "5120 8192 16 1, sigmoid raw, 8192, 48/48, swiglu, bf16:bf16 bf16:bf16"},
      {"MiniMax-M2.7", "3072 1536 256 8, sigmoid+bias, 0, 62/62, swiglu, fp8:fp8"},
      {"Mixtral-8x22B-v0.1", "6144 16384 8 2, softmax, 0, 56/56, swiglu, bf16:bf16"},
      {"Mixtral-8x7B-v0.1", "4096 14336 8 2, softmax, 0, 32/32, swiglu, bf16:bf16"},
      {"NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
       "2688 1856 128 6, sigmoid+bias x2.5, 3712, 23/52, relu2, bf16:bf16 bf16:bf16"},
      {"Qwen3-235B-A22B", "4096 1536 128 8, softmax, 0, 94/94, swiglu, bf16:bf16"},
      {"Qwen3-235B-A22B-NVFP4", "4096 1536 128 8, softmax, 0, 94/94, swiglu, nvfp4:bf16"},
      {"Qwen3-30B-A3B", "2048 768 128 8, softmax, 0, 48/48, swiglu, bf16:bf16"},
      {"Qwen3-30B-A3B-FP8", "2048 768 128 8, softmax, 0, 48/48, swiglu, fp8:fp8"},
      {"Qwen3-Coder-480B-A35B-Instruct", "6144 2560 160 8, softmax, 0, 62/62, swiglu, bf16:bf16"},
      {"Qwen3.5-122B-A10B", "3072 1024 256 8, softmax, 1024 gated, 48/48, swiglu, bf16:bf16 bf16:bf16"},
      {"Qwen3.5-35B-A3B", "2048 512 256 8, softmax, 512 gated, 40/40, swiglu, bf16:bf16 bf16:bf16"},
      {"Qwen3.5-397B-A17B", "4096 1024 512 10, softmax, 1024 gated, 60/60, swiglu, bf16:bf16 bf16:bf16"},
      {"gemma-4-26B-A4B", "2816 704 128 8, softmax, 0, 30/30, geglu-tanh, bf16:bf16 routed only"},
      {"gpt-oss-120b", "2880 2880 128 4, softmax, 0, 36/36, swiglu(1.702 1 7), mxfp4:bf16"},
      {"gpt-oss-20b", "2880 2880 32 4, softmax, 0, 24/24, swiglu(1.702 1 7), mxfp4:bf16"}};

  for (const auto& [name, facts] : expected) {
    const Scratch model;
    fs::create_symlink(fs::absolute(*folder / (name + ".json")), model.path() / "config.json");
    const fs::path modelopt = *folder / (name + ".hf_quant_config.json");
    if (fs::exists(modelopt)) fs::create_symlink(fs::absolute(modelopt), model.path() / "hf_quant_config.json");
    const Checkpoint checkpoint(model.path());
    EXPECT_EQ(summary(checkpoint.info()), facts) << name;
    for (const LayerInfo& layer : checkpoint.info().layers) {
      EXPECT_EQ(layer.bytes, checkpoint.info().layers[0].bytes) << name;
      for (const BankInfo& bank : layer.banks) EXPECT_EQ(why_unsupported(bank.config), std::nullopt) << name;
    }
  }
}

// Later members win, so `more` can override these.
std::string config_with(std::string_view more) {
  return fmt::format(R"({{"model_type": "qwen3_moe", "hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 8,
      "num_experts_per_tok": 2, "norm_topk_prob": true, "num_hidden_layers": 6, {}}})",
                     more);
}

ModelInfo info_of(std::string_view config) {
  const Scratch model;
  model.write("config.json", config);
  return Checkpoint(model.path()).info();
}

TEST(CheckpointConfig, OtherSpellingsMeanTheSame) {
  const std::string plain = config_with(R"("name": "NaN \" [Infinity")");
  for (const std::string& config :
       {plain, "\xEF\xBB\xBF" + plain + "\r\n", config_with("\r\n\"limits\": [Infinity, -Infinity, NaN]\r\n"),
        config_with(R"("hidden_size": 256.0, "quantization_config": null)"),
        config_with(R"("quantization_config": {})"),
        fmt::format(R"({{"hidden_size": 8, "text_config": {}, "model_type": "a_wrapper"}})", plain)}) {
    const ModelInfo info = info_of(config);
    EXPECT_EQ(summary(info), "256 128 8 2, softmax, 0, 6/6, swiglu, bf16:bf16") << config;
    EXPECT_EQ(info.layers[0].bytes, 8 * 3 * 256 * 128 * 2);
  }
}

TEST(CheckpointConfig, FindsTheMoELayers) {
  const std::string grouped = R"("n_group": 1, "routed_scaling_factor": 1, "n_shared_experts": 1, )";
  for (const auto& [settings, expected] : std::map<std::string, std::vector<int>>{
           {R"("decoder_sparse_step": 2, "mlp_only_layers": [3])", {1, 5}},
           {R"("model_type": "llama4_text", "moe_layers": [0, 4])", {0, 4}},
           {grouped + R"("model_type": "deepseek_v3", "first_k_dense_replace": 1, "moe_layer_freq": 2)", {2, 4}},
           {grouped + R"("model_type": "glm_moe_dsa", "num_hidden_layers": 2, "mlp_layer_types": ["sparse", "dense"])",
            {0}},
           {grouped + R"("model_type": "nemotron_h", "moe_shared_expert_intermediate_size": 64,
               "layers_block_type": ["mamba", "moe", "mlp", "moe"])",
            {1, 3}}}) {
    std::vector<int> found;
    for (const LayerInfo& layer : info_of(config_with(settings)).layers) found.push_back(layer.index);
    EXPECT_EQ(found, expected) << settings;
  }
}

TEST(CheckpointConfig, ExcludedLayersStayUnquantized) {
  const ModelInfo info = info_of(config_with(R"("quantization_config": {"quant_algo": "NVFP4",
      "ignore": ["model.layers.0*", "model.layers.1.mlp.gate", "model.layers.2.mlp.experts*", "mtp.layers.3*"]})"));
  for (const LayerInfo& layer : info.layers) {
    EXPECT_EQ(layer.banks[0].config.format, layer.index == 0 || layer.index == 2 ? Format::kBF16 : Format::kNVFP4);
  }
}

TEST(CheckpointConfig, RefusesByName) {
  const auto settings = [](std::string_view members) {
    return fmt::format(R"("quantization_config": {{{}}})", members);
  };
  const std::string hybrid = R"("quant_algo": "NVFP4", "hybrid_bit_map": )";
  for (const auto& [members, says] : std::map<std::string, std::string>{
           {R"("model_type": "dbrx")", R"(model_type is "dbrx"; expected a known family)"},
           {R"("model_type": null)", "model_type is missing"},
           {R"("hidden_size": "256")", R"(hidden_size is "256"; expected a whole number)"},
           {R"("hidden_size": NaN)", R"(hidden_size is "NaN")"},
           {R"("num_experts": 4096)", "from 1 to 2048"},
           {R"("num_experts_per_tok": 9)", "from 1 to 8"},
           {R"("num_hidden_layers": 1e15)", "from 1 to 1024"},
           {R"("hidden_act": "mish")", R"(hidden_act is "mish")"},
           {R"("norm_topk_prob": "no")", "true or false"},
           {R"("model_type": "deepseek_v3", "n_shared_experts": 1, "n_group": 3)", "a divisor of the 8 experts"},
           {R"("model_type": "minimax_m2", "scoring_func": "softmax")", R"(scoring_func is "softmax")"},
           {settings(R"("quant_method": "awq")"), R"(quant_method is "awq")"},
           {settings(R"("load_in_4bit": true)"), "quant_method is missing"},
           {settings(R"("quant_algo": "NVFP4_AWQ")"), R"(quant_algo is "NVFP4_AWQ")"},
           {settings(R"("quant_method": "fp8", "fmt": "e5m2")"), R"(fmt is "e5m2")"},
           {settings(R"("quant_method": "compressed-tensors", "transform_config": {"u": 1})"), "transform_config"},
           {settings(hybrid + R"({"0": [3, 4]})"), "each of the 8 experts"},
           {settings(hybrid + R"({"0": [2]})"), "hybrid_bit_map.0.0 is 2"},
           {settings(hybrid + R"({}, "demoted_format": "exl3_3")"), R"(demoted_format is "exl3_3")"},
           {R"("a": 1,)", "not valid UTF-8 JSON"},
           {R"("a": )" + std::string(100000, '['), "deeper than the limit of 64"},
           {R"("a": [)" + std::string(1100000, ','), "more JSON values than the limit"}}) {
    EXPECT_TRUE(refuses([&config = members] { info_of(config_with(config)); }, {"config.json", says}));
  }
  EXPECT_TRUE(refuses([] { Checkpoint("/no/such/model"); }, {"/no/such/model", "does not exist"}));
}

TEST(CheckpointConfig, Int4IsDescribedButNotLoaded) {
  const Scratch model;
  model.write("config.json", config_with(R"("quantization_config": {"quant_method": "compressed-tensors",
      "config_groups": {"a": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4}}}})"));
  const Checkpoint checkpoint(model.path());
  EXPECT_EQ(checkpoint.info().experts, 8);
  EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.load(0); }, {"config.json", "int4"}));
}

}  // namespace
}  // namespace moefuse::test
