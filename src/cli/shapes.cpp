#include "cli/shapes.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "cli/text.hpp"

namespace moefuse::cli {
namespace {

const std::array<Shape, 8> kNamedShapes = {{
    {"dsv3-ep8", 7168, 2048, 256, 32, 8},
    {"dsv3-tp8", 7168, 256, 256, 256, 8},
    {"dsv4pro-ep8", 7168, 3072, 384, 48, 6},
    {"dsv4flash-tp4", 4096, 512, 256, 256, 6},
    {"glm5-tp4", 6144, 512, 256, 256, 8},
    {"gptoss120b", 2880, 2880, 128, 128, 4},
    {"qwen3-30b", 2048, 768, 128, 128, 8},
    {"olmoe", 2048, 1024, 64, 64, 8},
}};

Shape parse_dimensions(std::string_view text) {
  Shape shape{.name = std::string(text)};
  std::string spaced = shape.name;
  std::ranges::replace(spaced, 'x', ' ');
  std::istringstream fields(spaced);
  fields >> shape.hidden >> shape.intermediate >> shape.experts >> shape.local >> shape.top_k;
  if (!fields || !fields.eof()) {
    throw std::invalid_argument(fmt::format(
        "the shape is '{}'; use HxIxExLOCALxK, such as 2048x768x128x128x8, or one of {}", text, shape_names()));
  }
  return shape;
}

void require_within(const Shape& shape, std::string_view field, int value, int most) {
  if (value >= 1 && value <= most) return;
  throw std::invalid_argument(fmt::format("in {}, {} is {}; use 1 to {}", shape.name, field, value, most));
}

}  // namespace

Shape parse_shape(std::string_view text) {
  const auto* named = std::ranges::find(kNamedShapes, text, &Shape::name);
  Shape shape = named == kNamedShapes.end() ? parse_dimensions(text) : *named;
  require_within(shape, "E", shape.experts, kMaxExperts);
  require_within(shape, "LOCAL", shape.local, shape.experts);
  require_within(shape, "K", shape.top_k, std::min(shape.experts, kMaxTopK));
  return shape;
}

std::string shape_names() {
  return join(kNamedShapes, ", ", [](const Shape& shape) { return shape.name; });
}

std::vector<Variant> standard_variants() {
  std::vector<Variant> variants;
  const auto add = [&](Format format, Precision precision, std::initializer_list<std::string_view> shapes) {
    for (const std::string_view name : shapes) variants.push_back({parse_shape(name), format, precision});
  };
  add(Format::kBF16, Precision::kBF16, {"olmoe", "qwen3-30b"});
  add(Format::kFP8, Precision::kFP8, {"dsv3-ep8", "dsv3-tp8", "qwen3-30b"});
  add(Format::kMXFP4, Precision::kBF16, {"dsv4flash-tp4", "dsv4pro-ep8", "gptoss120b"});
  add(Format::kMXFP4, Precision::kFP8, {"dsv4flash-tp4", "dsv4pro-ep8", "gptoss120b"});
  add(Format::kNF3, Precision::kBF16, {"dsv4pro-ep8", "glm5-tp4", "qwen3-30b"});
  add(Format::kNVFP4, Precision::kBF16, {"dsv4pro-ep8", "glm5-tp4", "qwen3-30b"});
  return variants;
}

}  // namespace moefuse::cli
