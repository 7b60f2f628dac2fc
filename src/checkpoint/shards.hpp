// The tensors of a checkpoint's folder by name, whichever shard holds them.
#pragma once

#include <initializer_list>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.hpp"

namespace moefuse::checkpoint {

inline constexpr std::string_view kSingleShard = "model.safetensors";
inline constexpr std::string_view kIndexFile = "model.safetensors.index.json";

// Thread-safe. With an index, a shard is opened only when one of its tensors is asked for.
class Shards {
 public:
  explicit Shards(fs::path folder);

  // Each tensor's shard, relative to the folder.
  [[nodiscard]] const ByName<std::string>& homes() const { return homes_; }
  [[nodiscard]] bool contains(std::string_view name) const { return homes_.contains(name); }
  [[nodiscard]] bool has_prefix(std::string_view prefix) const;
  [[nodiscard]] std::vector<std::string> names_under(std::string_view prefix) const;
  [[nodiscard]] const SafetensorsReader& shard_of(const std::string& name) const;
  // For a tensor that the checkpoint holds under none of these names.
  [[noreturn]] void refuse_missing(std::span<const std::string> names) const;

 private:
  void read_index();
  void add_shard(const std::string& file);

  fs::path folder_;
  fs::path catalog_;  // what says which tensors there are: the index, the only shard or the folder
  ByName<std::string> homes_;
  mutable std::mutex mutex_;
  mutable ByName<SafetensorsReader> open_;
};

// One job's use of the shards. It owns the tensors that had to be converted or aligned.
class TensorSource {
 public:
  explicit TensorSource(std::shared_ptr<const Shards> shards) : shards_(std::move(shards)) {}

  [[nodiscard]] const Shards& shards() const { return *shards_; }
  // The first of `prefix + name` that exists.
  [[nodiscard]] std::string find(const std::string& prefix, std::initializer_list<std::string_view> names) const;

  TensorView view(const std::string& name);
  // F32, BF16 or F16, of exactly this shape.
  TensorView floats(const std::string& name, std::initializer_list<std::int64_t> shape);
  // Exact, since F32 holds every value of the other two.
  TensorView as_f32(const TensorView& floats);
  TensorView keep(const Tensor& tensor) { return kept_.emplace_back(tensor); }

  // Keeps what a job has already read from counting as its memory.
  void release_pages() const;

  void require_finite(const std::string& name, const TensorView& values) const;
  // "<shard>: tensor <name> <problem>"
  [[noreturn]] void refuse(const std::string& name, std::string_view problem) const;
  // "<shard>: tensor <name> is <type and shape>; expected <expected>"
  [[noreturn]] void refuse_shape(const std::string& name, std::string_view expected) const;

 private:
  std::shared_ptr<const Shards> shards_;
  std::set<const SafetensorsReader*> touched_;
  ByName<Tensor> aligned_;
  std::vector<Tensor> kept_;
};

bool is_float(DType dtype);
bool has_shape(const TensorView& view, std::initializer_list<std::int64_t> shape);

}  // namespace moefuse::checkpoint
