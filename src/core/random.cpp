#include "moefuse/random.hpp"

#include <cstdint>

#include "core/elementwise.hpp"
#include "core/views.hpp"

namespace moefuse {

void fill_normal(const MutableView& tensor, std::uint64_t seed, float deviation, Stream stream) {
  core::require_dense(tensor, "tensor");
  core::require_float(tensor, "tensor");
  core::elementwise_on(tensor.device).fill_normal(tensor, seed, deviation, {.device = tensor.device, .stream = stream});
}

}  // namespace moefuse
