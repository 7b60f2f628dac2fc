// Gathers one rank's part of a layer from a checkpoint, and packs it.
#pragma once

#include <memory>
#include <vector>

#include "checkpoint/block.hpp"
#include "checkpoint/parallel.hpp"

namespace moefuse::checkpoint {

// Makes the tensors that a loaded layer keeps.
class DeviceMemory {
 public:
  DeviceMemory(Device device, const Allocate& allocate) : device_(device), allocate_(allocate) {}

  Experts bank(const ExpertsConfig& config);
  // An absent view stays absent.
  TensorView copy_of(const TensorView& host);

  std::vector<Tensor> owned;

 private:
  MutableView make(DType dtype, std::span<const std::int64_t> shape);

  Device device_;
  const Allocate& allocate_;
};

class LayerReader {
 public:
  // Finds and checks the routed experts.
  LayerReader(std::shared_ptr<const Shards> shards, const Config& config, const LayerInfo& layer,
              const LoadOptions& options);

  void add_router_and_shared_expert();

  [[nodiscard]] const LayerWeights& weights() const { return weights_; }
  [[nodiscard]] std::vector<Bank> pack(DeviceMemory& memory) const;

 private:
  void add_routed_experts();
  void add_shared_expert();
  void add_router();
  void check_formats(const StoredExpert& expert) const;
  void check_tier(const Linear& linear, int id) const;
  void add_expert(std::size_t bank_index, const StoredExpert& expert, Range channels);
  [[nodiscard]] Experts pack_bank(std::size_t bank_index, DeviceMemory& memory) const;
  [[noreturn]] void refuse(const StoredExpert& expert, std::string_view reason) const;
  [[noreturn]] void blame(const StoredExpert& expert, std::string_view reason) const;

  const Config& config_;
  const LayerInfo& layer_;
  LoadOptions options_;
  std::shared_ptr<TensorSource> source_;
  Block block_;
  LayerWeights weights_;
  std::vector<std::vector<StoredExpert>> stored_;  // where each expert of each bank came from
};

}  // namespace moefuse::checkpoint
