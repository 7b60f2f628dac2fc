#include "checkpoint/side_files.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/config.hpp"
#include "checkpoint/json.hpp"

namespace moefuse::checkpoint {
namespace {

// How publishers name the same weights in another framework's files.
constexpr auto kOtherWeights =
    std::to_array<std::string_view>({"pytorch_model", "consolidated", "original/", "metal/"});

// A link in a downloaded folder could point at any of the user's files, so only these are followed: links within the
// folder, and those from a hub cache's <repository>/snapshots/<revision> into <repository>/blobs.
bool may_follow(const fs::path& folder, const fs::path& target) {
  const fs::path root = fs::canonical(folder);
  const fs::path snapshots = root.parent_path();
  return target.native().starts_with((root / "").native()) ||
         (snapshots.filename() == "snapshots" && target.parent_path() == snapshots.parent_path() / "blobs");
}

}  // namespace

std::vector<fs::path> list_side_files(const fs::path& folder, const Shards& shards) {
  std::set<fs::path> rewritten{kConfigFile, kIndexFile};
  for (const auto& [name, file] : shards.homes()) rewritten.insert(fs::path(file).lexically_normal());

  std::vector<fs::path> files;
  for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::recursive_directory_iterator(); ++entry) {
    const fs::path file = entry->path().lexically_relative(folder);
    const auto starts = [&](std::string_view start) { return file.native().starts_with(start); };
    if (file.filename().native().starts_with('.') || std::any_of(kOtherWeights.begin(), kOtherWeights.end(), starts)) {
      entry.disable_recursion_pending();
    } else if ((entry->is_symlink() || entry->is_regular_file()) && !rewritten.contains(file)) {
      files.push_back(file);
    }
  }
  return files;
}

void copy_side_file(const fs::path& input, const fs::path& output, const fs::path& file) {
  // A link to a folder of shards, whose quantized copies are already there.
  if (is_taken(output / file)) return;
  fs::create_directories((output / file).parent_path());
  const fs::path target = fs::weakly_canonical(input / file);
  if (fs::is_regular_file(target) && may_follow(input, target)) {
    fs::copy_file(target, output / file);
  } else {
    fs::create_symlink(target, output / file);
  }
}

void write_config(const fs::path& input, const fs::path& output, std::string_view settings) {
  const MappedFile file(input / kConfigFile);
  std::string_view members = file.bytes().substr(0, file.bytes().rfind('}'));
  members = members.substr(0, members.find_last_not_of(" \t\r\n") + 1);
  // It comes last, so it wins over a null or empty one that was there.
  const std::string added = indent_json(fmt::format(R"({{"quantization_config": {}}})", settings));
  write_file(output / kConfigFile, fmt::format("{},{}\n", members, std::string_view(added).substr(1)));
}

void write_index(const fs::path& output, const ByName<std::string>& homes, std::uint64_t total_bytes) {
  std::vector<std::string> members;
  members.reserve(homes.size());
  for (const auto& [name, file] : homes) members.push_back(fmt::format("{}: {}", literal(name), literal(file)));
  const std::string index =
      fmt::format(R"({{"metadata": {{"total_size": {}}}, "weight_map": {{{}}}}})", total_bytes, join(members, ","));
  write_file(output / kIndexFile, indent_json(index) + "\n");
}

}  // namespace moefuse::checkpoint
