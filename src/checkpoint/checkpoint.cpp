#include "moefuse/checkpoint.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <mutex>
#include <set>
#include <stdexcept>
#include <utility>

#include "checkpoint/layer_reader.hpp"
#include "moefuse/error.hpp"

namespace moefuse {
namespace {

// "3 to 60", or "1, 3, 6" for layers with gaps between them.
std::string list_layers(const std::vector<LayerInfo>& layers) {
  if (layers.empty()) return "none";
  if (layers.size() > 2 && layers.back().index - layers.front().index + 1 == std::ssize(layers)) {
    return fmt::format("{} to {}", layers.front().index, layers.back().index);
  }
  std::vector<std::string> indices;
  indices.reserve(layers.size());
  for (const LayerInfo& layer : layers) indices.push_back(std::to_string(layer.index));
  return checkpoint::join(indices, ", ");
}

// Whether a name inside a block, such as "experts.7.w1.weight", belongs to an expert outside the range.
bool is_foreign(std::string_view name, checkpoint::Range experts) {
  constexpr std::string_view kExperts = "experts.";
  int id = experts.first;
  if (name.starts_with(kExperts)) std::from_chars(name.data() + kExperts.size(), name.data() + name.size(), id);
  return id < experts.first || id >= experts.end();
}

std::vector<std::string> files_with(const checkpoint::Shards& shards, const std::string& prefix,
                                    checkpoint::Range experts) {
  if (shards.homes().empty()) return {std::string(checkpoint::kSingleShard)};
  std::set<std::string> files;
  for (const std::string& name : shards.names_under(prefix)) {
    if (!is_foreign(std::string_view(name).substr(prefix.size()), experts)) files.insert(shards.homes().at(name));
  }
  return {files.begin(), files.end()};
}

}  // namespace

struct Checkpoint::State {
  explicit State(const std::filesystem::path& path)
      : config(checkpoint::Config::read(path)), folder(std::filesystem::absolute(path)) {}

  // An empty folder is looked at again, since its weights may have been fetched meanwhile.
  std::shared_ptr<const checkpoint::Shards> shards() const {
    const std::scoped_lock lock(mutex);
    if (!known_shards || known_shards->homes().empty()) known_shards = std::make_shared<checkpoint::Shards>(folder);
    return known_shards;
  }

  checkpoint::LayerReader read(const LayerInfo& layer, const LoadOptions& options) const {
    if (!config.info.unsupported.empty()) throw CheckpointError(config.info.unsupported);
    return {shards(), config, layer, options};
  }

  checkpoint::Config config;
  std::filesystem::path folder;
  mutable std::mutex mutex;
  mutable std::shared_ptr<const checkpoint::Shards> known_shards;
};

Checkpoint::Checkpoint(const std::filesystem::path& folder) : state_(std::make_shared<State>(folder)) {}

const ModelInfo& Checkpoint::info() const { return state_->config.info; }

const LayerInfo& Checkpoint::layer(int index) const {
  const std::vector<LayerInfo>& layers = info().layers;
  const auto found = std::find_if(layers.begin(), layers.end(), [&](const LayerInfo& l) { return l.index == index; });
  if (found == layers.end()) {
    throw std::invalid_argument(
        fmt::format("layer is {}; expected one of the model's MoE layers: {}", index, list_layers(layers)));
  }
  return *found;
}

std::string Checkpoint::block_name(int layer) const {
  return checkpoint::find_block(*state_->shards(), *state_->config.family, this->layer(layer).index);
}

std::vector<std::string> Checkpoint::files(int layer, Shard expert_parallel) const {
  return files_with(*state_->shards(), block_name(layer) + ".",
                    checkpoint::experts_of(expert_parallel, info().experts));
}

std::vector<std::string> Checkpoint::files() const { return files_with(*state_->shards(), "", {.count = kMaxExperts}); }

std::vector<QuantizedLinear> Checkpoint::quantized_linears() const {
  const auto source = std::make_shared<checkpoint::TensorSource>(state_->shards());
  const checkpoint::Shards& shards = source->shards();
  std::vector<QuantizedLinear> linears;
  for (const auto& [name, file] : shards.homes()) {
    if (name.find(".experts.") != std::string::npos) continue;
    std::optional<checkpoint::LinearSpec> spec = checkpoint::quantized_module_of(*source, name);
    if (!spec) continue;
    spec->fp8_block = state_->config.quantization.fp8_block;
    std::vector<std::string> tensors = shards.names_under(spec->module + ".");
    std::erase(tensors, spec->module + ".bias");
    linears.push_back({spec->module, checkpoint::read_linear(*source, *spec).weights, std::move(tensors), source});
  }
  return linears;
}

LayerWeights Checkpoint::weights(int layer, const LoadOptions& options) const {
  checkpoint::LayerReader reader = state_->read(this->layer(layer), options);
  if (info().routed_only.empty()) reader.add_router_and_shared_expert();
  return reader.weights();
}

RoutedBanks Checkpoint::load_routed(int layer, const LoadOptions& options, const Allocate& allocate) const {
  checkpoint::DeviceMemory memory(options.device, allocate);
  return {.banks = state_->read(this->layer(layer), options).pack(memory), .owned = std::move(memory.owned)};
}

MoE Checkpoint::load(int layer, const LoadOptions& options, const Allocate& allocate) const {
  if (!info().routed_only.empty()) {
    checkpoint::fail(state_->folder / checkpoint::kConfigFile,
                     fmt::format("a layer of {} cannot run as a whole, because {}; load its routed experts alone",
                                 checkpoint::literal(info().family), info().routed_only));
  }
  checkpoint::LayerReader reader = state_->read(this->layer(layer), options);
  reader.add_router_and_shared_expert();
  const LayerWeights& host = reader.weights();
  checkpoint::DeviceMemory memory(options.device, allocate);
  return MoE(
      {.projection = {.weight = memory.copy_of(host.projection.weight), .bias = memory.copy_of(host.projection.bias)},
       .router = Router(host.router, {.bias = memory.copy_of(host.tables.bias),
                                      .hash_table = memory.copy_of(host.tables.hash_table)}),
       .banks = reader.pack(memory),
       .shared_gate = memory.copy_of(host.shared_gate),
       .owned = std::move(memory.owned)});
}

MoE MoE::from_checkpoint(const std::filesystem::path& folder, int layer, const LoadOptions& options) {
  return Checkpoint(folder).load(layer, options);
}

}  // namespace moefuse
