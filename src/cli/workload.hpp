// Times a layer on consecutive calls, each with its own tokens and routing, as the layers of a model would be.
// So weights come from memory, not from the cache that the call before has filled.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/check.hpp"
#include "cli/subject.hpp"

namespace moefuse::cli {

enum class Routing : std::uint8_t {
  kUniform,
  kZipf,  // the n-th most popular expert is drawn in proportion to 1 / n
  kHot,   // every token takes expert 0, and the rest uniformly
};

struct WorkloadOptions {
  Routing routing = Routing::kUniform;
  int max_sms = 0;
  int capacity = 0;  // kGrouped: the rows set aside for each expert; 0 leaves no gaps
};

// What one call cannot do without, on average.
struct Work {
  double bytes = 0;  // the active experts' weights, the input and the output
  double flops = 0;
  double floor_us = 0;  // the time that these take at an H100's measured peak rates
};

struct Measurement {
  int tokens = 0;
  double us = 0;
  Work work;
  std::optional<Verdict> verdict;
};

// Checks up to `check_rows` of the rows that the timed calls wrote.
Measurement measure(const Subject& subject, int tokens, const WorkloadOptions& options, int check_rows);

}  // namespace moefuse::cli
