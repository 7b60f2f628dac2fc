// The names of an enumeration whose values count from 0.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "layer/checks.hpp"

namespace moefuse::layer {

template <class Enum, std::size_t kCount>
struct Names {
  std::string_view noun;
  std::array<std::string_view, kCount> names;

  void check(Enum value) const {
    if (static_cast<std::size_t>(value) >= kCount) refuse("{} is no {}", static_cast<int>(value), noun);
  }

  [[nodiscard]] std::string_view name(Enum value) const {
    check(value);
    return names[static_cast<std::size_t>(value)];
  }

  // "a, b or c".
  [[nodiscard]] std::string list(std::span<const Enum> values) const {
    std::string text(name(values.front()));
    for (std::size_t i = 1; i < values.size(); ++i) {
      text.append(i + 1 < values.size() ? ", " : " or ").append(name(values[i]));
    }
    return text;
  }

  [[nodiscard]] Enum parse(std::string_view text) const {
    std::array<Enum, kCount> all{};
    for (std::size_t i = 0; i < kCount; ++i) {
      all[i] = static_cast<Enum>(i);
      if (names[i] == text) return all[i];
    }
    refuse("{} is \"{}\", but must be {}", noun, text, list(all));
  }
};

}  // namespace moefuse::layer
