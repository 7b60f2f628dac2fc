// Prints measurements as they come, as a table or as JSON lines.
#pragma once

#include "cli/workload.hpp"

namespace moefuse::cli {

class Report {
 public:
  Report(Device device, bool json) : device_(device), json_(json) {}

  void add(const Subject& subject, const Measurement& measurement);
  // Prints the summary, and throws if any measurement failed its check.
  void finish() const;

 private:
  void print_header() const;
  void print_row(const Subject& subject, const Measurement& measurement) const;

  Device device_;
  bool json_;
  int cells_ = 0;
  int wrong_ = 0;
  double log_ratio_sum_ = 0;
};

}  // namespace moefuse::cli
