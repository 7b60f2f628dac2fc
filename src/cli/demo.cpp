#include <fmt/core.h>

#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <system_error>

#include "cli/commands.hpp"
#include "cli/interrupt.hpp"
#include "cli/report.hpp"
#include "cli/text.hpp"
#include "moefuse/random.hpp"

namespace moefuse::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kHidden = 512;
constexpr int kIntermediate = 256;
constexpr int kExperts = 16;
constexpr int kTopK = 4;
constexpr int kTokens = 64;

// A new folder, which is removed again unless it was asked for by name and the demo got to its end.
class DemoFolder {
 public:
  explicit DemoFolder(const fs::path& name) : path_(name.empty() ? make_temporary() : name) {
    if (!name.empty() && !fs::create_directories(name)) {
      throw std::invalid_argument(fmt::format("--keep {} exists already; choose a new name", name.string()));
    }
  }
  DemoFolder(const DemoFolder&) = delete;
  DemoFolder& operator=(const DemoFolder&) = delete;
  ~DemoFolder() {
    std::error_code ignored;
    if (!kept_) fs::remove_all(path_, ignored);
  }

  fs::path operator/(std::string_view name) const { return path_ / name; }
  void keep() { kept_ = true; }

 private:
  static fs::path make_temporary() {
    std::string name = fs::temp_directory_path() / "moefuse-demo-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category(), name);
    return name;
  }

  fs::path path_;
  bool kept_ = false;
};

class RandomFile {
 public:
  void add(const std::string& name, int rows, int cols, float deviation) {
    const Tensor& tensor = storage_.emplace_back(Tensor(DType::kBF16, {rows, cols}));
    fill_normal(tensor, std::hash<std::string>()(name), deviation);
    tensors_.push_back({name, tensor});
  }

  void write(const fs::path& path) const { write_safetensors(path, tensors_); }

 private:
  std::vector<Tensor> storage_;
  std::vector<NamedTensor> tensors_;
};

void write_config(const fs::path& path) {
  std::ofstream file(path);
  file << fmt::format(R"({{
  "model_type": "qwen3_moe",
  "dtype": "bfloat16",
  "hidden_act": "silu",
  "hidden_size": {},
  "moe_intermediate_size": {},
  "num_experts": {},
  "num_experts_per_tok": {},
  "norm_topk_prob": true,
  "num_hidden_layers": 1
}}
)",
                      kHidden, kIntermediate, kExperts, kTopK);
  if (!file.flush()) throw std::system_error(errno, std::generic_category(), path.string());
}

// One layer in Qwen3-MoE's layout.
void write_checkpoint(const fs::path& folder) {
  RandomFile file;
  const auto add_linear = [&](const std::string& name, int rows, int cols) {
    file.add(fmt::format("model.layers.0.mlp.{}.weight", name), rows, cols, 1 / std::sqrt(static_cast<float>(cols)));
  };
  add_linear("gate", kExperts, kHidden);
  for (int expert = 0; expert < kExperts; ++expert) {
    add_linear(fmt::format("experts.{}.gate_proj", expert), kIntermediate, kHidden);
    add_linear(fmt::format("experts.{}.up_proj", expert), kIntermediate, kHidden);
    add_linear(fmt::format("experts.{}.down_proj", expert), kHidden, kIntermediate);
  }
  fs::create_directory(folder);
  write_config(folder / "config.json");
  file.write(folder / "model.safetensors");
}

}  // namespace

void demo(const DemoOptions& options) {
  defer_interrupts();
  DemoFolder folder(options.keep);
  print_line(fmt::format(
      "A random Qwen3-MoE layer ({} experts, top {}, H {}, I {}), saved as a checkpoint in each format, loaded,\n"
      "timed with its router, and checked against a float64 oracle. It is small: `moefuse bench` times real sizes.\n",
      kExperts, kTopK, kHidden, kIntermediate));
  const fs::path original = folder / "bf16";
  write_checkpoint(original);

  Report report(options.device, /*json=*/false);
  for (const Format format : {Format::kBF16, Format::kFP8, Format::kMXFP4, Format::kNVFP4, Format::kNF3}) {
    throw_if_interrupted();
    const fs::path checkpoint = folder / to_string(format);
    if (checkpoint != original) quantize_checkpoint(original, checkpoint, format, {.device = options.device});
    const Subject subject = load_subject(Checkpoint(checkpoint), 0, std::nullopt, {.device = options.device});
    for (const int tokens : {1, kTokens}) report.add(subject, measure(subject, tokens, {}, kTokens));
  }
  report.finish();
  print_line("\nEvery output agrees with the oracle.");

  if (options.keep.empty()) return;
  RandomFile input;
  input.add("x", kTokens, kHidden, 1);
  input.write(folder / "x.safetensors");
  folder.keep();
  print_line(fmt::format("The checkpoints and an input, x.safetensors, are in {}.", options.keep.string()));
}

}  // namespace moefuse::cli
