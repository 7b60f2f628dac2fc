// What the core needs from a GPU, with no CUDA type. A build without CUDA has no GPUs, and the rest throw DeviceError.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.hpp"

namespace moefuse::cuda {

// Empty without a driver.
std::vector<Device> usable_gpus();
std::string gpu_name(Device device);
void wait_for(backend::Queue queue);

// Releasing the memory waits for all work on the device.
std::shared_ptr<void> allocate(Device device, std::size_t bytes);

// Between any two of the host and the GPUs. Waits.
void copy_bytes(const void* from, void* to, std::size_t bytes, backend::Queue queue);
// From a host view of any strides to dense memory on the queue's GPU. Waits.
void upload(const TensorView& from, void* to, backend::Queue queue);

std::vector<double> time_replays(Device device, int runs, const std::function<void(Stream)>& work);

}  // namespace moefuse::cuda
