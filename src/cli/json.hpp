// What --json prints.
#pragma once

#include <string>

#include "cli/workload.hpp"
#include "moefuse/checkpoint.hpp"

namespace moefuse::cli {

// One line.
std::string json_text(const Subject& subject, const Measurement& measurement);
std::string json_text(const ModelInfo& info);

}  // namespace moefuse::cli
