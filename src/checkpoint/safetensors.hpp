// The safetensors format: the length of a JSON header as 8 little-endian bytes, that header, then the tensors' bytes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/files.hpp"
#include "moefuse/tensor.hpp"

namespace moefuse::checkpoint {

template <class Value>
using ByName = std::map<std::string, Value, std::less<>>;

// A tensor as a header describes it. It may have a type or a rank that no view can hold, and still be copied.
struct Entry {
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::uint64_t bytes = 0;
  std::uint64_t offset = 0;  // from the start of the file

  static Entry of(DType dtype, std::span<const std::int64_t> shape);
};

// "[2, 3]"
std::string shape_text(std::span<const std::int64_t> shape);

// Every entry of an open file lies inside it and overlaps no other.
class SafetensorsReader {
 public:
  explicit SafetensorsReader(const fs::path& path);

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] const ByName<Entry>& entries() const { return entries_; }
  [[nodiscard]] const Entry& entry(std::string_view name) const;
  [[nodiscard]] std::string_view bytes(const Entry& entry) const;
  // The format does not promise alignment, so a tensor that lacks it is copied into `copies`, once.
  [[nodiscard]] TensorView view(std::string_view name, ByName<Tensor>& copies) const;
  void release_pages() const { file_.release_pages(); }

 private:
  void check_extents() const;

  fs::path path_;
  MappedFile file_;
  ByName<Entry> entries_;
};

// Lays the file out first, so that tensors can then arrive in any order and in pieces.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const fs::path& path, ByName<Entry> entries);

  // Both start `offset` bytes into the tensor.
  void write(const std::string& name, std::string_view bytes, std::uint64_t offset = 0) const;
  void write(const std::string& name, const TensorView& values, std::uint64_t offset = 0) const;
  void finish() const { file_.sync(); }

 private:
  NewFile file_;
  ByName<Entry> entries_;
};

}  // namespace moefuse::checkpoint
