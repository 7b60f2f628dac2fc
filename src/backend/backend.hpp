// The interfaces that each device implements. Arguments are validated once, above them, in src/layer.
#pragma once

#include <cstddef>

#include "backend/calls.hpp"

namespace moefuse::backend {

// Where a call runs. A GPU back end makes the device current for the call, and restores the caller's.
struct Queue {
  Device device;
  Stream stream;
};

template <class Self>
class Interface {
 public:
  Interface(const Interface&) = delete;
  Interface& operator=(const Interface&) = delete;
  virtual ~Interface() = default;

 private:
  friend Self;
  Interface() = default;
};

class ExpertsBackend : public Interface<ExpertsBackend> {
 public:
  // A multiple of kAlignment.
  [[nodiscard]] virtual std::size_t packed_bytes(const ExpertsConfig& config) const = 0;
  virtual void pack(const PackCall& call, Queue queue) const = 0;

  [[nodiscard]] virtual std::size_t workspace_bytes(const LayerShape& shape) const = 0;
  virtual void forward(const ForwardCall& call, Queue queue) const = 0;

  [[nodiscard]] virtual std::size_t grouped_workspace_bytes(const ExpertsConfig& config, int rows) const = 0;
  virtual void forward_grouped(const GroupedCall& call, Queue queue) const = 0;

  virtual void round_activations(const RoundCall& call, Queue queue) const = 0;
};

class RouterBackend : public Interface<RouterBackend> {
 public:
  virtual void logits(const LogitsCall& call, Queue queue) const = 0;
  virtual void route(const RouteCall& call, Queue queue) const = 0;
};

const ExpertsBackend& cpu_experts();
const RouterBackend& cpu_router();

// In a build without CUDA these throw DeviceError.
const ExpertsBackend& cuda_experts();
const RouterBackend& cuda_router();

inline const ExpertsBackend& experts_on(Device device) { return device.is_cuda() ? cuda_experts() : cpu_experts(); }
inline const RouterBackend& router_on(Device device) { return device.is_cuda() ? cuda_router() : cpu_router(); }

}  // namespace moefuse::backend
