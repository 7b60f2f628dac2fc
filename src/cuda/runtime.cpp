#include "cuda/runtime.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "cuda/gpu.hpp"
#include "moefuse/error.hpp"

namespace moefuse::cuda {
namespace {

struct Gpu {
  int major = 0;
  int minor = 0;
  int multiprocessors = 0;
  int max_shared_bytes = 0;

  // The kernels are sm_90a machine code, which no other architecture runs.
  [[nodiscard]] bool supported() const { return major == 9 && minor == 0; }
};

struct Inventory {
  cudaError_t status = cudaSuccess;  // why there are no GPUs
  std::vector<Gpu> gpus;
};

// Creates no context, so it costs the GPUs no memory.
Inventory take_inventory() {
  int count = 0;
  Inventory inventory{.status = cudaGetDeviceCount(&count)};
  if (inventory.status != cudaSuccess) {
    cudaGetLastError();
    return inventory;
  }
  for (int index = 0; index < count; ++index) {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, which, index), "query a GPU");
      return value;
    };
    inventory.gpus.push_back({.major = attribute(cudaDevAttrComputeCapabilityMajor),
                              .minor = attribute(cudaDevAttrComputeCapabilityMinor),
                              .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                              .max_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)});
  }
  return inventory;
}

const Inventory& inventory() {
  static const Inventory kInventory = take_inventory();
  return kInventory;
}

const Gpu& existing_gpu(Device device) {
  const auto& [status, gpus] = inventory();
  if (status != cudaSuccess) {
    throw DeviceError(fmt::format("{} is not available ({}); it needs an NVIDIA GPU and a driver for CUDA {}",
                                  to_string(device), cudaGetErrorString(status), CUDART_VERSION / 1000));
  }
  if (device.index < 0 || std::cmp_greater_equal(device.index, gpus.size())) {
    throw DeviceError(fmt::format("{} does not exist; the number of GPUs is {}", to_string(device), gpus.size()));
  }
  return gpus[device.index];
}

const Gpu& usable_gpu(Device device) {
  const Gpu& gpu = existing_gpu(device);
  if (!gpu.supported()) {
    throw DeviceError(fmt::format("{} ({}) has compute capability {}.{}; moefuse needs 9.0, as in an H100 or H200",
                                  to_string(device), gpu_name(device), gpu.major, gpu.minor));
  }
  return gpu;
}

// Lifts a kernel's limit on dynamic shared memory all the way, so that no thread can lower it under another. Each
// thread remembers what it has lifted, and so needs no lock.
void allow_all_shared_memory(const void* kernel) {
  thread_local std::vector<std::pair<const void*, int>> lifted;
  int index = 0;
  check(cudaGetDevice(&index), "find the current GPU");
  if (std::ranges::find(lifted, std::pair(kernel, index)) != lifted.end()) return;

  const int available = usable_gpu(Device::cuda(index)).max_shared_bytes;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             available - static_cast<int>(attributes.sharedSizeBytes)),
        "raise a kernel's shared memory limit");
  lifted.emplace_back(kernel, index);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const std::string message = fmt::format("cannot {}: {}", action, cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw DeviceError(message);
}

DeviceScope::DeviceScope(Device device) : current_(device.index) {
  usable_gpu(device);
  check(cudaGetDevice(&previous_), "find the current GPU");
  if (previous_ != current_) check(cudaSetDevice(current_), "select a GPU");
}

DeviceScope::~DeviceScope() {
  if (previous_ != current_) cudaSetDevice(previous_);
}

int multiprocessor_count(Device device) { return usable_gpu(device).multiprocessors; }

void launch_untyped(const void* kernel, const Grid& grid, Stream stream, const void* params) {
  if (grid.shared_bytes > 0) allow_all_shared_memory(kernel);
  cudaLaunchAttribute dependent{};
  dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = native(stream),
                                  .attrs = &dependent,
                                  .numAttrs = grid.dependent ? 1U : 0U};
  std::array arguments{const_cast<void*>(params)};  // NOLINT(cppcoreguidelines-pro-type-const-cast): only read
  check(cudaLaunchKernelExC(&config, kernel, arguments.data()), "launch a kernel");
}

std::vector<Device> usable_gpus() {
  std::vector<Device> devices;
  for (int index = 0; const Gpu& gpu : inventory().gpus) {
    if (gpu.supported()) devices.push_back(Device::cuda(index));
    ++index;
  }
  return devices;
}

std::string gpu_name(Device device) {
  existing_gpu(device);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device.index), "query a GPU");
  return std::data(properties.name);
}

void wait_for(backend::Queue queue) {
  const DeviceScope scope(queue.device);
  check(cudaStreamSynchronize(native(queue.stream)), "finish the work on a GPU");
}

}  // namespace moefuse::cuda
