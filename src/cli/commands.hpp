// The subcommands. Each prints its results, and throws if it fails or a check does.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "cli/shapes.hpp"
#include "cli/subject.hpp"
#include "cli/workload.hpp"

namespace moefuse::cli {

struct BenchOptions {
  std::filesystem::path checkpoint;  // empty: random weights
  std::optional<int> layer;          // unset: the first MoE layer
  bool standard = false;
  std::vector<Shape> shapes;
  std::vector<Format> formats;
  std::vector<Precision> precisions;
  std::vector<int> tokens;
  SubjectOptions subject;
  WorkloadOptions workload;
  int check_rows = 4;  // 0: no check
  bool json = false;
};

struct DemoOptions {
  Device device;
  std::filesystem::path keep;  // empty: a temporary folder
};

struct InspectOptions {
  std::filesystem::path checkpoint;
  bool json = false;
};

struct RunOptions {
  std::filesystem::path checkpoint;
  int layer = 0;
  std::filesystem::path input;
  std::filesystem::path output;  // empty: none is written
  LoadOptions load;
  bool check = false;
  int check_rows = 64;
};

struct ConvertOptions {
  std::filesystem::path checkpoint;
  std::filesystem::path output;
  Format format = Format::kNVFP4;
  Device device;
};

void bench(const BenchOptions& options);
void demo(const DemoOptions& options);
void inspect(const InspectOptions& options);
void run(const RunOptions& options);
void quantize(const ConvertOptions& options);

}  // namespace moefuse::cli
