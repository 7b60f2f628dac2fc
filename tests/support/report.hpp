// Says where a result is wrong, in terms that point at a kernel's tiles.
#pragma once

#include <string>

#include "support/problem.hpp"

namespace moefuse::test {

std::string report(const Problem& problem, const reference::Matrix& actual, const reference::Expected& expected,
                   const reference::Comparison& comparison, const reference::Sample& sample);

}  // namespace moefuse::test
