// Quantized copies of checkpoints.
#include <map>

#include "checkpoint/synthetic.hpp"
#include "support/device_test.hpp"

namespace moefuse::test {
namespace {

namespace fs = std::filesystem;

constexpr int kLayer = Synthetic::kLayer;

MOEFUSE_DEVICE_SUITE(CheckpointQuantize);

// Every MoE layer must be in the files, so layer 1 is made the only one.
Layout one_layer(std::string_view name) {
  Layout layout = layout_named(name);
  layout.config += R"(, "mlp_layer_types": ["dense", "sparse"])";
  return layout;
}

// The relative L2 error of a quantized layer's routed weights, with a check that its biases are untouched.
double weight_error(const Synthetic& original, const BankWeights& bank) {
  double error = 0;
  double total = 0;
  const auto add = [&](const Quantized& exact, const Quantized& rounded) {
    const reference::Matrix a = reference::dequantize(exact, 0);
    const reference::Matrix b = reference::dequantize(rounded, 0);
    for (std::size_t i = 0; i < a.values().size(); ++i) {
      error += std::pow(a.values()[i] - b.values()[i], 2);
      total += std::pow(a.values()[i], 2);
    }
  };
  for (int expert = 0; expert < Synthetic::kExperts; ++expert) {
    const ExpertWeights& before = original.banks[expert].weights;
    const ExpertWeights& after = bank.experts.at(expert);
    if (before.gate) add(*before.gate, *after.gate);
    add(before.up, after.up);
    add(before.down, after.down);
    for (const auto bias : {&ExpertWeights::gate_bias, &ExpertWeights::up_bias, &ExpertWeights::down_bias}) {
      if ((before.*bias).present()) {
        EXPECT_TRUE(same_bits(after.*bias, before.*bias));
      }
    }
  }
  return std::sqrt(error / total);
}

TEST_P(CheckpointQuantize, EveryFormatLoadsBackWithTheReportedError) {
  // What rounding Gaussian weights costs in each format, with a tenth to spare.
  const std::map<Format, double> most_error{
      {Format::kFP8, 0.03}, {Format::kNVFP4, 0.105}, {Format::kMXFP4, 0.127}, {Format::kNF3, 0.2}};
  for (const char* name : {"glm4_moe", "mixtral", "granite", "llama4_stacked", "gpt_oss_stacked", "nemotron_h"}) {
    const Synthetic model(one_layer(name));
    for (const auto& [format, limit] : most_error) {
      SCOPED_TRACE(fmt::format("{} to {}", name, to_string(format)));
      const Scratch output;
      const QuantizeReport report =
          quantize_checkpoint(model.path(), output.path() / "q", format, {.device = device()});
      ASSERT_EQ(report.layers.size(), 1);
      EXPECT_LT(report.layers[0].relative_error, limit);
      EXPECT_LT(report.output_bytes, report.input_bytes);

      const Checkpoint quantized(output.path() / "q");
      const LayerWeights weights = quantized.weights(kLayer);
      EXPECT_EQ(weights.banks[0].config.format, format);
      EXPECT_NEAR(weight_error(model, weights.banks[0]), report.layers[0].relative_error, 1e-5);
      const MoE layer = quantized.load(kLayer, {.device = device()});
      for (std::size_t bank = 0; bank < weights.banks.size(); ++bank) {
        EXPECT_EQ(quantized.layer(kLayer).banks.at(bank).config.format,
                  layer.parts().banks.at(bank).experts.config().format);
      }
    }
  }
}

TEST(QuantizeCheckpoint, KeepsShardsOtherTensorsAndOtherFiles) {
  Layout layout = one_layer("glm4_moe");
  layout.config += R"(, "limit": Infinity)";
  const Synthetic model(layout);
  model.save(true);
  model.write("code/tokenizer.json", "words");
  model.write(".git/large", "history");
  model.write("pytorch_model.bin", "the same weights");
  const Scratch output;
  output.write("private", "not the checkpoint's");
  fs::create_symlink(output.path() / "private", model.path() / "outside");
  fs::create_symlink("code/tokenizer.json", model.path() / "inside");

  QuantizeProgress last;
  std::vector<int> layers;
  const QuantizeCheckpointOptions options{.on_progress =
                                              [&](const QuantizeProgress& now) {
                                                EXPECT_GE(now.bytes_done, last.bytes_done);
                                                EXPECT_FALSE(fs::exists(output.path() / "new/q"));
                                                last = now;
                                              },
                                          .on_layer = [&](const LayerError& done) { layers.push_back(done.layer); }};
  const QuantizeReport report = quantize_checkpoint(model.path(), output.path() / "new/q/", Format::kNVFP4, options);
  EXPECT_EQ(last.bytes_done, report.input_bytes);
  EXPECT_EQ(layers, std::vector{kLayer});

  const fs::path folder = output.path() / "new/q";
  EXPECT_EQ(Checkpoint(folder).files(kLayer), Checkpoint(model.path()).files(kLayer));
  const Safetensors rest(folder / "rest.safetensors");
  EXPECT_EQ(rest.names(), Safetensors(model.path() / "rest.safetensors").names());
  for (const std::string& name : rest.names()) EXPECT_TRUE(same_bits(rest.tensor(name), model.tensors.at(name)));
  const Safetensors expert(folder / "expert-0.safetensors");
  EXPECT_TRUE(same_bits(expert.tensor("model.layers.1.mlp.experts.0.gate_proj.weight_global_scale"),
                        expert.tensor("model.layers.1.mlp.experts.0.up_proj.weight_global_scale")));

  const std::string config = model.read("config.json");
  EXPECT_TRUE(output.read("new/q/config.json").starts_with(config.substr(0, config.size() - 1)));
  EXPECT_EQ(output.read("new/q/code/tokenizer.json"), "words");
  EXPECT_FALSE(fs::is_symlink(folder / "inside"));
  EXPECT_TRUE(fs::is_symlink(folder / "outside"));
  EXPECT_FALSE(fs::exists(folder / ".git") || fs::exists(folder / "pytorch_model.bin"));
}

TEST(QuantizeCheckpoint, CopiesFilesOutOfTheHubsCache) {
  const Synthetic model(one_layer("qwen3"));
  model.write("tokenizer.json", "words");
  const Scratch cache;
  fs::copy(model.path(), cache.path() / "blobs");
  const fs::path snapshot = cache.path() / "snapshots/0123";
  fs::create_directories(snapshot);
  for (const std::string& name : model.names()) fs::create_symlink("../../blobs/" + name, snapshot / name);

  quantize_checkpoint(snapshot, cache.path() / "q", Format::kFP8);
  fs::remove_all(cache.path() / "blobs");
  EXPECT_EQ(cache.read("q/tokenizer.json"), "words");
  EXPECT_EQ(Checkpoint(cache.path() / "q").weights(kLayer).banks[0].config.format, Format::kFP8);
}

TEST(QuantizeCheckpoint, TakesF32Experts) {
  Synthetic model(one_layer("granite"));
  const Scratch output;
  quantize_checkpoint(model.path(), output.path() / "from bf16", Format::kMXFP4);
  std::vector<Tensor> widened;
  for (auto& [name, view] : model.tensors) {
    if (name.ends_with("linear.weight")) view = widened.emplace_back(convert(view, DType::kF32));
  }
  model.save();
  quantize_checkpoint(model.path(), output.path() / "from f32", Format::kMXFP4);
  EXPECT_TRUE(output.read("from f32/model.safetensors") == output.read("from bf16/model.safetensors"));
}

TEST(QuantizeCheckpoint, AFailureLeavesNothingAndLosesNothing) {
  const Synthetic model(one_layer("qwen3"));
  const std::string before = model.read("model.safetensors");
  const Scratch output;
  const auto job = [&](const fs::path& from, const fs::path& to, const QuantizeCheckpointOptions& options = {}) {
    return [=] { quantize_checkpoint(from, to, Format::kNF3, options); };
  };
  const fs::path fresh = output.path() / "q";

  EXPECT_TRUE(refuses(job(model.path(), model.path()), {"already exists"}));
  EXPECT_TRUE(refuses(job(model.path(), model.path() / "config.json/"), {"already exists"}));
  EXPECT_TRUE(refuses(job(model.path(), model.path() / "config.json/q"), {"config.json", "Not a directory"}));
  EXPECT_TRUE(refuses(job(Synthetic(layout_named("qwen3_fp8")).path(), fresh), {"already quantized (fp8)"}));
  EXPECT_TRUE(refuses(job(Synthetic(layout_named("qwen3")).path(), fresh), {"has no tensor", "layers.0.mlp"}));
  const auto stop = [](const LayerError&) { throw std::runtime_error("interrupted"); };
  EXPECT_TRUE(refuses<std::runtime_error>(job(model.path(), fresh, {.on_layer = stop}), {"interrupted"}));
  {
    const FileSizeLimit limit(100000);
    EXPECT_TRUE(refuses(job(model.path(), fresh), {"model.safetensors", "cannot write", "too large"}));
  }
  EXPECT_TRUE(model.read("model.safetensors") == before);

  const std::string tensor = "model.layers.1.mlp.experts.4.up_proj.weight";
  set_element(model.tensors.at(tensor), {3, 4}, std::nan(""));
  model.save();
  EXPECT_TRUE(refuses(job(model.path(), fresh), {"model.safetensors", tensor, "NaN"}));
  EXPECT_EQ(output.names(), std::vector<std::string>());

  const auto take_the_name = [&](const LayerError&) { output.write("q/theirs", "kept"); };
  EXPECT_TRUE(
      refuses(job(Synthetic(one_layer("qwen3")).path(), fresh, {.on_layer = take_the_name}), {"cannot create"}));
  EXPECT_EQ(output.names(), (std::vector<std::string>{"q", "q/theirs"}));
}

}  // namespace
}  // namespace moefuse::test
