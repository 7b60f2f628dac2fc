// The few things that every launcher needs from the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "backend/backend.hpp"

namespace moefuse::cuda {

// Throws OutOfMemory or DeviceError, naming `action`, and clears the runtime's last error.
void check(cudaError_t status, const char* action);

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

// Makes a device current for a scope. Throws DeviceError if it is absent or cannot run our kernels.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int previous_ = 0;
  int current_ = 0;
};

int multiprocessor_count(Device device);

struct Grid {
  dim3 blocks;
  dim3 threads;
  std::size_t shared_bytes = 0;
  // Programmatic dependent launch: the kernel may start before the one ahead of it in the stream has finished, so
  // it must call cudaGridDependencySynchronize() before it touches global memory.
  bool dependent = false;
};

void launch_untyped(const void* kernel, const Grid& grid, Stream stream, const void* params);

// Launches on the current device a kernel whose one argument is a struct.
template <class Params>
void launch(void (*kernel)(Params), const Grid& grid, Stream stream, const Params& params) {
  launch_untyped(reinterpret_cast<const void*>(kernel), grid, stream, &params);
}

}  // namespace moefuse::cuda
