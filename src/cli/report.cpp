#include "cli/report.hpp"

#include <fmt/core.h>

#include <cmath>
#include <stdexcept>

#include "cli/json.hpp"
#include "cli/text.hpp"

namespace moefuse::cli {
namespace {

constexpr std::string_view kColumns = "{:<18} {:<9} {:<9} {:>6} {:>10} {:>7} {:>8}";
constexpr std::string_view kFloorColumns = " {:>9} {:>8}";

std::string fixed(double value, int decimals) { return fmt::format("{:.{}f}", value, decimals); }

std::string error_text(const std::optional<Verdict>& verdict) {
  if (!verdict) return "-";
  return fixed(verdict->comparison.whole, 4) + (verdict->comparison.passed ? " ok" : " WRONG");
}

}  // namespace

void Report::add(const Subject& subject, const Measurement& measurement) {
  if (json_) {
    print_line(json_text(subject, measurement));
  } else {
    if (cells_ == 0) print_header();
    print_row(subject, measurement);
  }
  ++cells_;
  if (measurement.verdict && !measurement.verdict->comparison.passed) ++wrong_;
  log_ratio_sum_ += std::log(measurement.us / measurement.work.floor_us);
}

void Report::finish() const {
  if (!json_ && device_.is_cuda() && cells_ > 1) {
    print_line(fmt::format("Geometric mean of {} cells: {:.3f} times an H100's floor.", cells_,
                           std::exp(log_ratio_sum_ / cells_)));
  }
  if (wrong_ > 0) throw std::runtime_error(fmt::format("{} of {} cells differ from the oracle", wrong_, cells_));
}

// A CPU's rates read better in smaller units, and a GPU's floor means nothing to it.
void Report::print_header() const {
  const bool gpu = device_.is_cuda();
  print_line(fmt::format("{}: {}", to_string(device_), device_name(device_)));
  print_line(fmt::format(kColumns, "shape", "format", "precision", "tokens", "us", gpu ? "TB/s" : "GB/s",
                         gpu ? "TFLOP/s" : "GFLOP/s") +
             (gpu ? fmt::format(kFloorColumns, "floor us", "x floor") : "") + "  error");
}

void Report::print_row(const Subject& subject, const Measurement& measurement) const {
  const bool gpu = device_.is_cuda();
  const Work& work = measurement.work;
  const double per_unit = measurement.us * (gpu ? 1e6 : 1e3);
  std::string row = fmt::format(kColumns, subject.name, subject.format_names(), to_string(subject.config().precision()),
                                measurement.tokens, fixed(measurement.us, 1), fixed(work.bytes / per_unit, 2),
                                fixed(work.flops / per_unit, 1));
  if (gpu) row += fmt::format(kFloorColumns, fixed(work.floor_us, 1), fixed(measurement.us / work.floor_us, 2));
  print_line(row + "  " + error_text(measurement.verdict));
}

}  // namespace moefuse::cli
