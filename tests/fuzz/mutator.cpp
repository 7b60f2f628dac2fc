// Random bytes rarely leave JSON valid, so most mutations swap one whole string or number for another.
#include <algorithm>
#include <array>
#include <cstddef>
#include <random>
#include <string>
#include <string_view>
#include <vector>

extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t max_size);

namespace {

constexpr auto kEdgeValues = std::to_array<std::string_view>({"0",
                                                              "-1",
                                                              "1",
                                                              "2",
                                                              "3",
                                                              "8",
                                                              "33",
                                                              "2048",
                                                              "32768",
                                                              "2147483648",
                                                              "281474976710656",
                                                              "18446744073709551615",
                                                              "0.5",
                                                              "1e300",
                                                              "NaN",
                                                              "Infinity",
                                                              "null",
                                                              "true",
                                                              "[]",
                                                              "[0]",
                                                              "{}",
                                                              R"("")",
                                                              R"("../a")",
                                                              R"("F16")",
                                                              R"("I32")"});

std::vector<std::string_view> values_in(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789";
  std::vector<std::string_view> values;
  for (std::size_t at = 0; (at = text.find_first_of("\"0123456789", at)) != std::string_view::npos;) {
    const bool quoted = text[at] == '"';
    const std::size_t stop = quoted ? text.find('"', at + 1) : text.find_first_not_of(kDigits, at);
    if (stop == std::string_view::npos) break;
    at += values.emplace_back(text.substr(at, stop - at + (quoted ? 1 : 0))).size();
  }
  return values;
}

}  // namespace

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t max_size, unsigned seed) {
  std::minstd_rand random(seed);
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  const std::vector<std::string_view> values = values_in({data, size});
  if (values.empty() || random() % 4 == 0) return LLVMFuzzerMutate(data, size, max_size);

  const std::string_view old = pick(values);
  std::string text(data, size);
  text.replace(old.data() - data, old.size(), random() % 2 == 0 ? pick(kEdgeValues) : pick(values));
  return text.copy(data, max_size);
}
