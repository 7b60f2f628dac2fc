// The layer shapes that `bench` knows by name, and the standard workloads made of them.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "moefuse/experts.hpp"

namespace moefuse::cli {

// One GPU's share of a layer: it holds the first `local` of the router's `experts`.
struct Shape {
  std::string name;
  int hidden = 0;
  int intermediate = 0;
  int experts = 0;
  int local = 0;
  int top_k = 0;
};

struct Variant {
  Shape shape;
  Format format = Format::kBF16;
  Precision precision = Precision::kBF16;
};

inline constexpr std::array kStandardTokens = {1, 8, 32, 128, 512, 2048, 8192};

// A name, or "HxIxExLOCALxK".
Shape parse_shape(std::string_view text);
std::string shape_names();

std::vector<Variant> standard_variants();

}  // namespace moefuse::cli
