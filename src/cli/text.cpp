#include "cli/text.hpp"

#include <fmt/core.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>

namespace moefuse::cli {

void print_line(std::string_view line) {
  fmt::print("{}\n", line);
  if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "standard output");
}

std::string format_bytes(std::uint64_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double size = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.1f} {}", size, kUnits[unit]);
}

std::string_view activation_name(Activation::Kind kind) {
  switch (kind) {
    case Activation::Kind::kSwiGLU: return "swiglu";
    case Activation::Kind::kSwiGLUStep: return "swiglu_step";
    case Activation::Kind::kGeGLU: return "geglu";
    case Activation::Kind::kGeGLUTanh: return "geglu_tanh";
    case Activation::Kind::kSiTU: return "situ";
    case Activation::Kind::kReLU2: return "relu2";
  }
  return "unknown";
}

}  // namespace moefuse::cli
