// Small checkpoints in each published layout, written without the loader's tables, with what they should compute.
#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "moefuse/checkpoint.hpp"
#include "moefuse/error.hpp"
#include "reference/reference.hpp"
#include "support/tensors.hpp"

namespace moefuse::test {

// A new folder, with a space and an accent in its name.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  void write(const std::string& file, std::string_view bytes) const;
  [[nodiscard]] std::string read(const std::string& file) const;
  // Of everything in it, relative and sorted.
  [[nodiscard]] std::vector<std::string> names() const;

 private:
  std::filesystem::path path_;
};

// While it lives, writes past this size fail, as they do on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes);
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;
  ~FileSizeLimit();

 private:
  rlimit before_{};
  void (*handler_)(int);
};

::testing::AssertionResult mentions(const std::exception& error, const std::vector<std::string>& parts);

// Whether the call throws an Error whose message has all these parts.
template <class Error = CheckpointError>
::testing::AssertionResult refuses(const std::function<void()>& call, const std::vector<std::string>& parts) {
  try {
    call();
  } catch (const Error& error) {
    return mentions(error, parts);
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

// How a linear layer is stored.
struct Storage {
  Format format = Format::kBF16;
  std::string data = ".weight";  // suffixes of its name
  std::string scales;
  std::string global_scale;
  std::string input_scale;
  bool divisors = false;  // those two are stored inverted, and as [1] instead of []
  BlockShape block;
  std::optional<DType> scale_type;
  bool per_tensor = false;
  bool in_blocks = false;  // the data's last axis is split into [K/32, 16]
};

struct Modules {
  std::string gate;  // empty if it is fused with `up`, or there is none
  std::string up;
  std::string down;
};

struct Layout {
  std::string name;
  std::string config;  // members of config.json, beside the sizes
  std::string modelopt_file;
  std::string block = "model.layers.1.mlp";
  std::string router_weight = "gate.weight";
  std::string choice_bias;
  std::string logits_bias;
  bool hashed = false;
  RouterConfig router{.top_k = 2};
  ExpertsOptions options;

  Modules experts{"gate_proj", "up_proj", "down_proj"};
  std::vector<Storage> storage{{}};  // experts take these in turn
  bool stacked = false;
  bool transposed = false;
  bool interleaved = false;
  Modules biases;  // tensors' names

  Modules shared;
  int shared_width = 0;
  Storage shared_storage;
  bool shared_gate = false;

  int hidden = 128;
  int intermediate = 192;
  bool routed_only = false;
};

const std::vector<Layout>& all_layouts();
const Layout& layout_named(std::string_view name);

// A model with 6 experts in layer 1 of 2. Its layer 0 is dense, or absent from the files.
class Synthetic : public Scratch {
 public:
  static constexpr int kLayer = 1;
  static constexpr int kExperts = 6;
  static constexpr int kTokens = 40;

  explicit Synthetic(const Layout& layout);

  // Writes `tensors` again, as one file or as an index and a shard for each expert and one for the rest.
  void save(bool sharded = false) const;
  [[nodiscard]] Tensor run(const MoE& layer) const;  // F32 on the CPU
  // The oracle's result on the weights as they were before being written. `precision` is the routed experts'.
  [[nodiscard]] reference::Expected expected(std::optional<Precision> precision = {}) const;

  std::map<std::string, TensorView> tensors;
  Tensor x;
  Tensor token_ids;
  reference::Routing routing;
  std::vector<reference::Bank> banks;  // one for each expert, then the shared one

 private:
  TensorView keep(const Tensor& tensor) { return memory_.emplace_back(tensor); }
  TensorView add(const std::string& name, const Tensor& tensor);
  Quantized draw(const Storage& storage, int experts, int rows, int cols);
  Quantized add_linear(const std::string& module, const Storage& storage, int experts, int rows, int cols);
  ExpertWeights add_experts(const std::string& prefix, const Modules& modules, const Storage& storage, int experts,
                            int width);
  void add_routed();
  void add_router();

  Layout layout_;
  Random random_{7};
  std::vector<Tensor> memory_;
};

::testing::AssertionResult within(const TensorView& actual, const reference::Expected& expected,
                                  reference::Bounds bounds);

}  // namespace moefuse::test
