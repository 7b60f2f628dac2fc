// Pieces of the commands' output.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "moefuse/activation.hpp"

namespace moefuse::cli {

// Writes a line to standard output and flushes it, so that a long job shows its results as it goes.
void print_line(std::string_view line);

// "1.5 GiB".
std::string format_bytes(std::uint64_t bytes);

std::string_view activation_name(Activation::Kind kind);

template <class Range, class Name>
std::string join(const Range& items, std::string_view separator, const Name& name) {
  std::string text;
  for (const auto& item : items) text.append(text.empty() ? "" : separator).append(name(item));
  return text;
}

}  // namespace moefuse::cli
