// The package's dataclasses as the library's structs, and back as keyword arguments.
#pragma once

#include <fmt/core.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <array>
#include <concepts>
#include <string_view>

#include "moefuse/error.hpp"
#include "moefuse/experts.hpp"
#include "moefuse/router.hpp"
#include "tensors.hpp"

namespace moefuse::python {

// A number or a string, with an error that names the argument.
template <class T>
T as(nb::handle value, std::string_view name) {
  T result{};
  if (nb::try_cast(value, result)) return result;
  constexpr std::string_view kKind = std::same_as<T, bool>    ? "True or False"
                                     : std::integral<T>       ? "an integer in range"
                                     : std::floating_point<T> ? "a number"
                                                              : "a string";
  throw TypeError(fmt::format("{} is {}; it must be {}", name, nb::repr(value).c_str(), kKind));
}

template <class T>
T field(nb::handle object, const char* name) {
  return as<T>(object.attr(name), name);
}

// A tuple or list of `Count` integers.
template <std::size_t Count>
std::array<int, Count> integers(nb::handle values, std::string_view name) {
  if ((!nb::isinstance<nb::tuple>(values) && !nb::isinstance<nb::list>(values)) || nb::len(values) != Count) {
    throw TypeError(fmt::format("{} is {}; it must be {} integers", name, nb::repr(values).c_str(), Count));
  }
  std::array<int, Count> result{};
  for (std::size_t i = 0; i < Count; ++i) result[i] = as<int>(values[i], name);
  return result;
}

BlockShape block_of(nb::handle block);
std::optional<Precision> precision_of(nb::handle name);

// From a moefuse.Quantized, or from a plain tensor of 16-bit weights.
Quantized quantized_of(nb::handle weights, std::string_view name);
// `part` of the moefuse.Quantized `whole`, sharing its memory.
nb::dict fields_of(const Quantized& part, nb::handle whole);

// From a dict whose keys are ExpertWeights' members.
ExpertWeights expert_weights_of(const nb::dict& weights);

ExpertsOptions options_of(nb::handle config);
ExpertsConfig config_of(nb::handle config);
// The fields that the weights decide.
nb::dict shape_fields_of(const ExpertsConfig& config);
nb::dict fields_of(const ExpertsConfig& config);

RouterConfig router_config_of(nb::handle config);
nb::dict fields_of(const RouterConfig& config);

}  // namespace moefuse::python
