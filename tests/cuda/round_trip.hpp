// Encodes weights with the GPU's codecs and decodes them again, all on the host.
#pragma once

#include <vector>

#include "formats/matrix.hpp"

namespace moefuse::test {

// The first expert's weights [rows, cols], as each codec of the matrix's format gives them to the tensor cores, times
// the scales that the kernel applies to their sums.
std::vector<std::vector<float>> round_trips(const formats::Matrix& weights);

}  // namespace moefuse::test
