#include "backend/backend.hpp"
#include "cuda/router/launch.hpp"
#include "cuda/runtime.hpp"

namespace moefuse::backend {
namespace {

class CudaRouter final : public RouterBackend {
 public:
  void logits(const LogitsCall& call, Queue queue) const override {
    const cuda::DeviceScope scope(queue.device);
    cuda::router::launch_logits(call, queue);
  }

  void route(const RouteCall& call, Queue queue) const override {
    const cuda::DeviceScope scope(queue.device);
    cuda::router::launch_route(call, queue);
  }
};

}  // namespace

const RouterBackend& cuda_router() {
  static const CudaRouter kInstance;
  return kInstance;
}

}  // namespace moefuse::backend
