// Stands in for the CUDA back end in a build without it.
#include "backend/backend.hpp"
#include "core/elementwise.hpp"
#include "cuda/gpu.hpp"
#include "moefuse/error.hpp"

namespace moefuse {
namespace {

[[noreturn]] void refuse() {
  throw DeviceError("cuda is not available: this moefuse was built without CUDA; use the device cpu");
}

}  // namespace

const backend::ExpertsBackend& backend::cuda_experts() { refuse(); }
const backend::RouterBackend& backend::cuda_router() { refuse(); }
const core::Elementwise& core::cuda_elementwise() { refuse(); }

namespace cuda {

std::vector<Device> usable_gpus() { return {}; }
std::string gpu_name(Device /*device*/) { refuse(); }
void wait_for(backend::Queue /*queue*/) { refuse(); }
std::shared_ptr<void> allocate(Device /*device*/, std::size_t /*bytes*/) { refuse(); }
void copy_bytes(const void* /*from*/, void* /*to*/, std::size_t /*bytes*/, backend::Queue /*queue*/) { refuse(); }
void upload(const TensorView& /*from*/, void* /*to*/, backend::Queue /*queue*/) { refuse(); }
std::vector<double> time_replays(Device /*device*/, int /*runs*/, const std::function<void(Stream)>& /*work*/) {
  refuse();
}

}  // namespace cuda
}  // namespace moefuse
