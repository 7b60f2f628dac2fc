// Gathers one rank's part of a layer from a checkpoint, and packs it.
#pragma once

#include <memory>
#include <vector>

#include "checkpoint/block.hpp"
#include "checkpoint/parallel.hpp"

namespace moefuse::checkpoint {

class LayerReader {
 public:
  // Finds and checks the routed experts.
  LayerReader(std::shared_ptr<const Shards> shards, const Config& config, const LayerInfo& layer,
              const LoadOptions& options);

  void add_router_and_shared_expert();

  [[nodiscard]] const LayerWeights& weights() const { return weights_; }
  [[nodiscard]] RoutedBanks pack() const;

 private:
  void add_routed_experts();
  void add_shared_expert();
  void add_router();
  void check_formats(const StoredExpert& expert) const;
  void check_tier(const Linear& linear, int id) const;
  void add_expert(std::size_t bank_index, const StoredExpert& expert, Range channels);
  [[nodiscard]] Experts pack_bank(std::size_t bank_index) const;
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
