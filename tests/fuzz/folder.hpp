// Turns a fuzzer's input into files.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

namespace moefuse::fuzz {

// Lasts for one input.
class Folder {
 public:
  Folder() { std::filesystem::create_directory(path); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path); }

  void write(std::string_view file, std::string_view bytes) const {
    std::ofstream(path / file, std::ios::binary) << bytes;
  }

  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("moefuse-fuzz-" + std::to_string(::getpid()));
};

// Removes the text up to the first line of three dashes, and returns it.
inline std::string_view take_part(std::string_view& input) {
  constexpr std::string_view kSeparator = "\n---\n";
  const std::string_view part = input.substr(0, input.find(kSeparator));
  input.remove_prefix(std::min(input.size(), part.size() + kSeparator.size()));
  return part;
}

// Supplies the header's length, which would otherwise go wrong with nearly every mutation.
inline std::string safetensors_file(std::string_view header, std::string_view data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header).append(data);
}

}  // namespace moefuse::fuzz
