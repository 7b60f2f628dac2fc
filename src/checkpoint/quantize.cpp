// Writes a copy of a checkpoint with quantized experts: first a plan of every shard, then one shard after another.
#include <fmt/core.h>

#include <cmath>
#include <map>
#include <set>
#include <stdexcept>
#include <utility>

#include "checkpoint/output_layout.hpp"
#include "checkpoint/side_files.hpp"
#include "moefuse/checkpoint.hpp"

namespace moefuse::checkpoint {
namespace {

// Other tensors are copied in pieces this long, so that progress is reported and the job can be stopped.
constexpr std::uint64_t kCopyBytes = std::uint64_t{64} << 20;

struct ShardPlan {
  ByName<Entry> entries;
  std::vector<std::string> copied;
  std::map<int, std::vector<int>> experts;  // by layer
};

struct ErrorSums {
  double error = 0;  // of squares
  double weights = 0;
  int experts = 0;
};

void add_error(const Tensor& original, const QuantizedTensor& quantized, ErrorSums& sums) {
  const auto on_host = [](const Tensor& t) { return t.view().device.is_cuda() ? copy_to(t, Device::cpu()) : t; };
  const Tensor exact = on_host(convert(original, DType::kF32));
  const Tensor rounded = on_host(dequantize(quantized));
  const float* a = exact.values<float>().data();
  const float* b = rounded.values<float>().data();
  const std::int64_t count = exact.view().elements();
  double error = 0;
  double weights = 0;
#pragma omp simd reduction(+ : error, weights)
  for (std::int64_t i = 0; i < count; ++i) {
    const double difference = static_cast<double>(a[i]) - b[i];
    error += difference * difference;
    weights += static_cast<double>(a[i]) * a[i];
  }
  sums.error += error;
  sums.weights += weights;
}

// A group's weights as one dense matrix on the device.
Tensor gather(const Group& group, Device device) {
  Tensor matrix(group.inputs[0]->weights.data.dtype, {1, group.rows(), group.cols()}, device);
  const std::int64_t count = std::ssize(group.inputs);
  const std::int64_t rows = group.rows() / count;
  for (std::int64_t i = 0; i < count; ++i) {
    copy(group.inputs[i]->weights.data,
         group.interleaved() ? matrix.view().slice(1, i, rows, count) : matrix.view().slice(1, i * rows, rows));
  }
  return matrix;
}

Config read_input(const fs::path& input, Format format) {
  Config config = Config::read(input);
  const ModelInfo& info = config.info;
  const fs::path file = input / kConfigFile;
  if (info.quantization != "none") {
    fail(file,
         fmt::format("the model is already quantized ({}); expected BF16, F16 or F32 experts", info.quantization));
  }
  if (info.layers.empty()) fail(file, "the model has no MoE layers");
  ExpertsConfig bank = info.layers[0].banks[0].config;
  bank.format = format;
  bank.options = config.options_for(format, false);
  if (const auto reason = why_unsupported(bank)) {
    fail(file, fmt::format("its experts cannot be {}: {}", to_string(format), *reason));
  }
  return config;
}

class Job {
 public:
  Job(const fs::path& input, Format format, const QuantizeCheckpointOptions& options)
      : input_(input),
        format_(format),
        options_(options),
        config_(read_input(input, format)),
        shards_(std::make_shared<Shards>(input)),
        layout_(config_, format, has_stacked_experts()),
        side_files_(list_side_files(input, *shards_)) {
    std::set<std::string> replaced;
    for (const LayerInfo& layer : config_.info.layers) plan_layer(layer.index, replaced);
    for (const auto& [name, file] : shards_->homes()) plan_tensor(name, file, replaced.contains(name));
    for (const auto& [file, plan] : plans_) {
      for (const auto& [name, entry] : plan.entries) {
        if (homes_.emplace(name, file).second) report_.output_bytes += entry.bytes;
      }
    }
  }

  [[nodiscard]] std::uint64_t output_bytes() const { return report_.output_bytes; }

  QuantizeReport write(const fs::path& folder) && {
    progress_.bytes_total = report_.input_bytes;
    for (const auto& [file, plan] : plans_) write_shard(folder, file, plan);
    if (plans_.size() > 1 || !plans_.contains(kSingleShard)) write_index(folder, homes_, report_.output_bytes);
    write_config(input_, folder, layout_.settings(plain_modules_));
    for (const fs::path& file : side_files_) {
      copy_side_file(input_, folder, file);
      advance(0);
    }
    for (const auto& [layer, sums] : errors_) report_.layers.push_back(layer_error(layer));
    return std::move(report_);
  }

 private:
  [[nodiscard]] bool has_stacked_experts() const {
    TensorSource source(shards_);
    return Block(source, config_, config_.info.layers[0].index).stacked();
  }

  // An expert goes to the shard that its down projection was in.
  void plan_layer(int layer, std::set<std::string>& replaced) {
    TensorSource source(shards_);
    const Block block(source, config_, layer);
    if (config_.info.shared_intermediate > 0 && config_.info.routed_only.empty()) {
      const Linear shared = block.shared_expert().up;
      if (shared.weights.data.dtype != DType::kBF16) {
        source.refuse_shape(shared.name,
                            "BF16, in which a shared expert runs beside quantized ones; save the model so");
      }
    }
    for (int expert = 0; expert < config_.info.experts; ++expert) {
      const StoredExpert stored = block.routed_expert(expert);
      for (const Linear* linear : stored.linears()) {
        const DType dtype = linear->weights.data.dtype;
        if (!is_float(dtype) || dtype != stored.up.weights.data.dtype) {
          source.refuse_shape(linear->name, "BF16, F16 or F32 weights, of one type throughout an expert");
        }
        replaced.insert(linear->name);
        if (linear->bias.present() && !layout_.stacked()) replaced.insert(linear->bias_name);
      }
      ShardPlan& plan = plans_[shards_->homes().at(stored.down.name)];
      plan.experts[layer].push_back(expert);
      for (const Group& group : layout_.groups(block, stored, expert)) layout_.plan(group, plan.entries);
    }
  }

  void plan_tensor(const std::string& name, const std::string& file, bool replaced) {
    const SafetensorsReader& shard = shards_->shard_of(name);
    const Entry& entry = shard.entry(name);
    report_.input_bytes += entry.bytes;
    if (replaced) return;
    ShardPlan& plan = plans_[file];
    if (!plan.entries.emplace(name, entry).second) {
      fail(shard.path(), fmt::format("tensor {} has a name that the quantized experts need", literal(name)));
    }
    plan.copied.push_back(name);
    constexpr std::string_view kWeight = ".weight";
    if (name.ends_with(kWeight) && entry.shape.size() == 2) {
      plain_modules_.push_back(name.substr(0, name.size() - kWeight.size()));
    }
  }

  void write_shard(const fs::path& folder, const std::string& file, const ShardPlan& plan) {
    progress_.file = file;
    advance(0);
    fs::create_directories((folder / file).parent_path());
    const SafetensorsWriter writer(folder / file, plan.entries);
    for (const std::string& name : plan.copied) copy_tensor(name, writer);
    for (const auto& [layer, experts] : plan.experts) {
      TensorSource source(shards_);
      const Block block(source, config_, layer);
      for (const int expert : experts) {
        const StoredExpert stored = block.routed_expert(expert);
        for (const Group& group : layout_.groups(block, stored, expert)) {
          layout_.write(group, expert, quantize_group(source, group, errors_[layer]), writer);
        }
        source.release_pages();
        advance(replaced_bytes(stored));
        if (++errors_[layer].experts == config_.info.experts && options_.on_layer)
          options_.on_layer(layer_error(layer));
      }
    }
    writer.finish();
  }

  void copy_tensor(const std::string& name, const SafetensorsWriter& writer) {
    const SafetensorsReader& shard = shards_->shard_of(name);
    const std::string_view bytes = shard.bytes(shard.entry(name));
    for (std::uint64_t offset = 0; offset < bytes.size(); offset += kCopyBytes) {
      const std::string_view piece = bytes.substr(offset, kCopyBytes);
      writer.write(name, piece, offset);
      shard.release_pages();
      advance(piece.size());
    }
  }

  QuantizedTensor quantize_group(const TensorSource& source, const Group& group, ErrorSums& sums) const {
    const Tensor matrix = gather(group, options_.device);
    QuantizedTensor quantized;
    try {
      quantized = quantize(matrix, format_);
    } catch (const std::invalid_argument& error) {
      for (const Linear* input : group.inputs) source.require_finite(input->name, input->weights.data);
      source.refuse(group.inputs[0]->name, fmt::format("cannot be quantized: {}", error.what()));
    }
    add_error(matrix, quantized, sums);
    return quantized;
  }

  [[nodiscard]] std::uint64_t replaced_bytes(const StoredExpert& stored) const {
    const auto bytes = [](const TensorView& view) {
      return view.present() ? view.elements() * size_of(view.dtype) : 0;
    };
    std::uint64_t total = 0;
    for (const Linear* linear : stored.linears()) {
      total += bytes(linear->weights.data) + (layout_.stacked() ? 0 : bytes(linear->bias));
    }
    return total;
  }

  [[nodiscard]] LayerError layer_error(int layer) const {
    const ErrorSums& sums = errors_.at(layer);
    return {.layer = layer, .relative_error = sums.weights > 0 ? std::sqrt(sums.error / sums.weights) : 0};
  }

  void advance(std::uint64_t bytes) {
    progress_.bytes_done += bytes;
    if (options_.on_progress) options_.on_progress(progress_);
  }

  fs::path input_;
  Format format_;
  const QuantizeCheckpointOptions& options_;
  Config config_;
  std::shared_ptr<const Shards> shards_;
  OutputLayout layout_;
  std::vector<fs::path> side_files_;
  ByName<ShardPlan> plans_;
  ByName<std::string> homes_;
  std::vector<std::string> plain_modules_;
  std::map<int, ErrorSums> errors_;
  QuantizeProgress progress_;
  QuantizeReport report_;
};

void require_room(const fs::path& output, std::uint64_t bytes) {
  // Some network file systems report no capacity at all.
  const fs::space_info space = fs::space(output.parent_path());
  if (space.capacity > 0 && space.available < bytes) {
    fail(output, fmt::format("needs {} bytes, but its disk has only {} free", bytes, space.available));
  }
}

}  // namespace
}  // namespace moefuse::checkpoint

namespace moefuse {

QuantizeReport quantize_checkpoint(const std::filesystem::path& input, const std::filesystem::path& output,
                                   Format format, const QuantizeCheckpointOptions& options) try {
  using namespace checkpoint;
  if (format == Format::kBF16 || format == Format::kF16) {
    throw std::invalid_argument(fmt::format("format is {}; expected fp8, nvfp4, mxfp4 or nf3", to_string(format)));
  }
  if (output.empty()) throw std::invalid_argument("output is empty; expected the name of a new folder");
  fs::path folder = fs::absolute(output);
  if (!folder.has_filename()) folder = folder.parent_path();
  if (is_taken(folder)) fail(output, "already exists; choose a new name for the quantized checkpoint");

  Job job(input, format, options);
  fs::create_directories(folder.parent_path());
  require_room(folder, job.output_bytes());
  const Draft draft(folder);
  fs::create_directory(draft.path());
  QuantizeReport report = std::move(job).write(draft.path());
  draft.publish();  // renaming a folder fails if anything with contents took the name meanwhile
  return report;
} catch (const std::filesystem::filesystem_error& error) {
  checkpoint::fail(error.path2().empty() ? error.path1() : error.path2(), error.code().message());
}

}  // namespace moefuse
