// The files of a checkpoint other than its shards, as a quantized copy needs them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/shards.hpp"

namespace moefuse::checkpoint {

// Tokenizers, code, licences and the like, relative to the folder. Hidden files, and other copies of the same weights,
// are left out.
std::vector<fs::path> list_side_files(const fs::path& folder, const Shards& shards);

void copy_side_file(const fs::path& input, const fs::path& output, const fs::path& file);

// Adds a quantization_config, and leaves the rest of config.json as it was, byte for byte.
void write_config(const fs::path& input, const fs::path& output, std::string_view settings);

void write_index(const fs::path& output, const ByName<std::string>& homes, std::uint64_t total_bytes);

}  // namespace moefuse::checkpoint
