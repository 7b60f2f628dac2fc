// The names of an enumeration whose values count from 0.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "core/views.hpp"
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

  [[nodiscard]] Enum parse(std::string_view text) const {
    for (std::size_t i = 0; i < kCount; ++i) {
      if (names[i] == text) return static_cast<Enum>(i);
    }
    refuse("{} is \"{}\", but must be {}", noun, text, core::alternatives(names));
  }
};

}  // namespace moefuse::layer
