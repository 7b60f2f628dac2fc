#include "checkpoint/shards.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "checkpoint/json.hpp"

namespace moefuse::checkpoint {
namespace {

// A test of the name alone: links are the folder's own business, and the hub's cache is made of them.
bool stays_inside(std::string_view file) {
  if (file.starts_with('/') || std::any_of(file.begin(), file.end(), [](unsigned char c) { return c < ' '; })) {
    return false;
  }
  return !file.empty() && fmt::format("/{}/", file).find("/../") == std::string::npos;
}

std::set<std::string> safetensors_in(const fs::path& folder) {
  std::set<std::string> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string file = entry.path().filename();
    if (file.ends_with(".safetensors") && !file.starts_with('.')) files.insert(file);
  }
  if (error) fail(folder, "cannot list it: " + error.message());
  return files;
}

}  // namespace

// As in transformers, a single file wins over an index.
Shards::Shards(fs::path folder) : folder_(std::move(folder)), catalog_(folder_) {
  if (is_taken(folder_ / kSingleShard)) {
    catalog_ /= kSingleShard;
    add_shard(std::string(kSingleShard));
  } else if (is_taken(folder_ / kIndexFile)) {
    catalog_ /= kIndexFile;
    read_index();
  } else {
    for (const std::string& file : safetensors_in(folder_)) add_shard(file);
  }
}

void Shards::read_index() {
  Json::for_each_tensor(MappedFile(catalog_).bytes(), catalog_, "weight_map", [&](const Json& file) {
    if (!stays_inside(file.text())) file.refuse("the name of a file inside the checkpoint's folder");
    homes_[std::string(file.key())] = file.text();
  });
  if (homes_.empty()) fail(catalog_, "lists no tensors; expected a weight_map that gives each tensor's file");
}

void Shards::add_shard(const std::string& file) {
  for (const auto& [name, entry] : open_.emplace(file, folder_ / file).first->second.entries()) {
    const auto [home, added] = homes_.emplace(name, file);
    if (!added) {
      fail(folder_ / file,
           fmt::format("tensor {} is in {} too, and no index says which to use", literal(name), literal(home->second)));
    }
  }
}

bool Shards::has_prefix(std::string_view prefix) const {
  const auto first = homes_.lower_bound(prefix);
  return first != homes_.end() && first->first.starts_with(prefix);
}

std::vector<std::string> Shards::names_under(std::string_view prefix) const {
  std::vector<std::string> names;
  for (auto home = homes_.lower_bound(prefix); home != homes_.end() && home->first.starts_with(prefix); ++home) {
    names.push_back(home->first);
  }
  return names;
}

const SafetensorsReader& Shards::shard_of(const std::string& name) const {
  const auto home = homes_.find(name);
  if (home == homes_.end()) refuse_missing({&name, 1});
  const std::string& file = home->second;
  const std::scoped_lock lock(mutex_);
  if (const auto found = open_.find(file); found != open_.end()) return found->second;
  std::error_code ignored;
  if (fs::status(folder_ / file, ignored).type() == fs::file_type::not_found) {
    fail(folder_ / file, fmt::format("is missing, and the index puts tensor {} there", literal(name)));
  }
  return open_.emplace(file, folder_ / file).first->second;
}

void Shards::refuse_missing(std::span<const std::string> names) const {
  if (homes_.empty() && catalog_ == folder_) fail(folder_, "has no weights: expected .safetensors files");
  std::vector<std::string> literals;
  for (const std::string& name : names) literals.push_back(literal(name));
  fail(catalog_, "has no tensor " + join(literals, " or "));
}

std::string TensorSource::find(const std::string& prefix, std::initializer_list<std::string_view> names) const {
  std::vector<std::string> tried;
  for (const std::string_view name : names) {
    if (shards_->contains(tried.emplace_back(prefix).append(name))) return tried.back();
  }
  shards_->refuse_missing(tried);
}

TensorView TensorSource::view(const std::string& name) {
  const SafetensorsReader& shard = shards_->shard_of(name);
  touched_.insert(&shard);
  return shard.view(name, aligned_);
}

TensorView TensorSource::floats(const std::string& name, std::initializer_list<std::int64_t> shape) {
  const TensorView found = view(name);
  if (!is_float(found.dtype) || !has_shape(found, shape)) refuse_shape(name, "F32, BF16 or F16 " + shape_text(shape));
  return found;
}

TensorView TensorSource::as_f32(const TensorView& floats) {
  return !floats.present() || floats.dtype == DType::kF32 ? floats : keep(convert(floats, DType::kF32));
}

void TensorSource::release_pages() const {
  for (const SafetensorsReader* shard : touched_) shard->release_pages();
}

void TensorSource::require_finite(const std::string& name, const TensorView& values) const {
  const Tensor f32 = convert(values, DType::kF32);
  for (const float value : f32.values<const float>()) {
    if (!std::isfinite(value)) refuse(name, std::isnan(value) ? "holds NaN" : "holds infinity");
  }
}

void TensorSource::refuse(const std::string& name, std::string_view problem) const {
  fail(shards_->shard_of(name).path(), fmt::format("tensor {} {}", literal(name), problem));
}

void TensorSource::refuse_shape(const std::string& name, std::string_view expected) const {
  const Entry& entry = shards_->shard_of(name).entry(name);
  refuse(name, fmt::format("is {} {}; expected {}", entry.dtype, shape_text(entry.shape), expected));
}

bool is_float(DType dtype) { return dtype == DType::kF32 || dtype == DType::kBF16 || dtype == DType::kF16; }

bool has_shape(const TensorView& view, std::initializer_list<std::int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), view.sizes().begin(), view.sizes().end());
}

}  // namespace moefuse::checkpoint
