#include "checkpoint/safetensors.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <mutex>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <utility>

#include "checkpoint/json.hpp"
#include "moefuse/checkpoint.hpp"

namespace moefuse::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kAlignment = 8;  // of the widest element
constexpr std::int64_t kMaxTensorBytes = std::int64_t{1} << 48;
constexpr std::string_view kMetadata = "__metadata__";

// DeepSeek-V4 labels its packed nibbles I8.
constexpr auto kTypeNames = std::to_array<std::pair<std::string_view, DType>>({
    {"F32", DType::kF32},
    {"F16", DType::kF16},
    {"BF16", DType::kBF16},
    {"F8_E4M3", DType::kE4M3},
    {"F8_E8M0", DType::kE8M0},
    {"U8", DType::kU8},
    {"I8", DType::kU8},
    {"I32", DType::kI32},
    {"I64", DType::kI64},
});

std::optional<DType> dtype_named(std::string_view name) {
  for (const auto& [known, dtype] : kTypeNames) {
    if (known == name) return dtype;
  }
  return std::nullopt;
}

Entry read_entry(const Json& json, std::uint64_t data_start) {
  Entry entry{.dtype = json["dtype"].text()};
  const Json shape = json["shape"];
  if (!shape) shape.refuse("a list of sizes");
  std::int64_t room = kMaxTensorBytes;  // bounds the product of the sizes, and with it every stride
  for (const Json& size : shape.items()) {
    entry.shape.push_back(size.integer(0, room));
    room /= std::max<std::int64_t>(entry.shape.back(), 1);
  }

  const Json offsets = json["data_offsets"];
  const std::vector<Json> bounds = offsets.items();
  if (bounds.size() != 2) offsets.refuse("[begin, end]");
  const std::int64_t begin = bounds[0].integer(0, kMaxTensorBytes);
  entry.bytes = bounds[1].integer(begin, kMaxTensorBytes) - begin;
  entry.offset = data_start + begin;
  if (const std::optional<DType> dtype = dtype_named(entry.dtype)) {
    const std::uint64_t needed = Entry::of(*dtype, entry.shape).bytes;
    if (entry.bytes != needed) {
      offsets.refuse(fmt::format("a span of {} bytes for {} {}", needed, entry.dtype, shape_text(entry.shape)));
    }
  }
  return entry;
}

// Pointers to the map's elements, sorted by a key of their entries and then by name.
template <class Map, class Key>
auto sorted_by(Map& entries, Key key) {
  std::vector<decltype(&*entries.begin())> order;
  order.reserve(entries.size());
  for (auto& named : entries) order.push_back(&named);
  std::sort(order.begin(), order.end(), [&](auto* a, auto* b) {
    return key(a->second) != key(b->second) ? key(a->second) < key(b->second) : a->first < b->first;
  });
  return order;
}

}  // namespace

Entry Entry::of(DType dtype, std::span<const std::int64_t> shape) {
  const auto* type = std::find_if(kTypeNames.begin(), kTypeNames.end(), [&](auto& t) { return t.second == dtype; });
  return {.dtype = std::string(type->first),
          .shape = {shape.begin(), shape.end()},
          .bytes = std::accumulate(shape.begin(), shape.end(), std::uint64_t{1}, std::multiplies()) * size_of(dtype)};
}

std::string shape_text(std::span<const std::int64_t> shape) {
  std::vector<std::string> sizes;
  for (const std::int64_t size : shape) sizes.push_back(std::to_string(size));
  return fmt::format("[{}]", join(sizes, ", "));
}

SafetensorsReader::SafetensorsReader(const fs::path& path) : path_(path), file_(path) {
  const std::string_view all = file_.bytes();
  if (all.size() <= kLengthBytes) fail(path, fmt::format("is truncated: it has only {} bytes", all.size()));
  if (all[kLengthBytes] != '{') fail(path, "is not a safetensors file: it does not start with a JSON header");
  std::uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, all.data(), kLengthBytes);
  if (header_bytes > kMaxJsonBytes) {
    fail(path, fmt::format("claims a header of {} bytes; the limit is {} MiB", header_bytes, kMaxJsonBytes >> 20));
  }
  if (header_bytes > all.size() - kLengthBytes) {
    fail(path, fmt::format("is truncated: it has {} bytes, and its header alone takes {}", all.size(), header_bytes));
  }

  Json::for_each_tensor(all.substr(kLengthBytes, header_bytes), path, "", [&](const Json& member) {
    if (member.key() != kMetadata)
      entries_[std::string(member.key())] = read_entry(member, kLengthBytes + header_bytes);
  });
  check_extents();
}

void SafetensorsReader::check_extents() const {
  std::uint64_t end = 0;
  for (const auto* named : sorted_by(entries_, [](const Entry& e) { return std::pair(e.offset, e.bytes); })) {
    const auto& [name, entry] = *named;
    if (entry.offset < end) fail(path_, fmt::format("tensor {} overlaps another", literal(name)));
    end = entry.offset + entry.bytes;
    if (end > file_.bytes().size()) {
      fail(path_, fmt::format("is truncated: it has {} bytes, but tensor {} ends at byte {}", file_.bytes().size(),
                              literal(name), end));
    }
  }
}

const Entry& SafetensorsReader::entry(std::string_view name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail(path_, fmt::format("has no tensor {}", literal(name)));
  return found->second;
}

std::string_view SafetensorsReader::bytes(const Entry& entry) const {
  return file_.bytes().substr(entry.offset, entry.bytes);
}

TensorView SafetensorsReader::view(std::string_view name, ByName<Tensor>& copies) const {
  const Entry& found = entry(name);
  const std::optional<DType> dtype = dtype_named(found.dtype);
  if (!dtype) fail(path_, fmt::format("tensor {} has the unsupported type {}", literal(name), literal(found.dtype)));
  if (found.shape.size() > kMaxRank) {
    fail(path_, fmt::format("tensor {} has {} axes; the limit is {}", literal(name), found.shape.size(), kMaxRank));
  }
  const std::string_view data = bytes(found);
  if (data.empty() || found.offset % size_of(*dtype) == 0) return TensorView::dense(data.data(), *dtype, found.shape);

  Tensor& aligned = copies[std::string(name)];
  if (!aligned.view().present()) {
    aligned = Tensor(*dtype, found.shape);
    std::memcpy(aligned.view().data, data.data(), data.size());
  }
  return aligned;
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path, ByName<Entry> entries)
    : file_(path), entries_(std::move(entries)) {
  // The format allows no padding between tensors. An element's size divides its tensor's, so putting the sizes
  // with more factors of two first aligns every tensor.
  std::string header = fmt::format(R"({{{}:{{"format":"pt"}})", literal(kMetadata));
  std::uint64_t end = 0;
  for (auto* named : sorted_by(entries_, [](const Entry& e) { return -std::countr_zero(e.bytes | kAlignment); })) {
    auto& [name, entry] = *named;
    entry.offset = std::exchange(end, end + entry.bytes);
    header += fmt::format(R"(,{}:{{"dtype":{},"shape":{},"data_offsets":[{},{}]}})", literal(name),
                          literal(entry.dtype), shape_text(entry.shape), entry.offset, end);
  }
  header += '}';
  header.append(-header.size() % kAlignment, ' ');
  for (auto& [name, entry] : entries_) entry.offset += kLengthBytes + header.size();

  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{header.size()});
  file_.write_at(0, {length.data(), length.size()});
  file_.write_at(kLengthBytes, header);
}

void SafetensorsWriter::write(const std::string& name, std::string_view bytes, std::uint64_t offset) const {
  const Entry& entry = entries_.at(name);
  if (offset + bytes.size() > entry.bytes) throw std::logic_error("a write runs past the tensor " + literal(name));
  file_.write_at(entry.offset + offset, bytes);
}

void SafetensorsWriter::write(const std::string& name, const TensorView& values, std::uint64_t offset) const {
  const bool ready = !values.device.is_cuda() && values.is_dense();
  const Tensor staged = ready ? Tensor() : copy_to(values, Device::cpu());
  const auto* data = static_cast<const char*>(ready ? values.data : staged.view().data);
  write(name, std::string_view(data, values.elements() * size_of(values.dtype)), offset);
}

}  // namespace moefuse::checkpoint

namespace moefuse {

struct Safetensors::State {
  explicit State(const std::filesystem::path& path) : reader(path) {}

  checkpoint::SafetensorsReader reader;
  mutable std::mutex mutex;
  mutable checkpoint::ByName<Tensor> copies;
};

Safetensors::Safetensors(const std::filesystem::path& path) : state_(std::make_shared<State>(path)) {}

std::vector<std::string> Safetensors::names() const {
  std::vector<std::string> result;
  for (const auto& [name, entry] : state_->reader.entries()) result.push_back(name);
  return result;
}

bool Safetensors::contains(std::string_view name) const { return state_->reader.entries().contains(name); }

TensorView Safetensors::tensor(std::string_view name) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->reader.view(name, state_->copies);
}

void write_safetensors(const std::filesystem::path& path, std::span<const NamedTensor> tensors) {
  using namespace checkpoint;
  ByName<Entry> entries;
  for (const auto& [name, view] : tensors) {
    if (!view.present()) throw std::invalid_argument(fmt::format("tensors: {} is an absent view", literal(name)));
    if (name == kMetadata || !entries.emplace(name, Entry::of(view.dtype, view.sizes())).second) {
      throw std::invalid_argument(fmt::format("tensors: the name {} is reserved or used twice", literal(name)));
    }
  }
  // Publishing would replace a device such as /dev/null.
  std::error_code ignored;
  if (is_taken(path) && !fs::is_regular_file(path, ignored)) fail(path, "exists and is not a regular file");

  const Draft draft(fs::is_symlink(path, ignored) ? fs::canonical(path) : path);
  const SafetensorsWriter writer(draft.path(), std::move(entries));
  for (const auto& [name, view] : tensors) writer.write(name, view);
  writer.finish();
  draft.publish();
}

}  // namespace moefuse
