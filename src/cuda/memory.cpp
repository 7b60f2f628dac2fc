// Allocation on a GPU, and copies to and from it.
#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "cuda/gpu.hpp"
#include "cuda/runtime.hpp"

namespace moefuse::cuda {
namespace {

constexpr std::int64_t kBounceBytes = 4 << 20;

std::int64_t bytes_of(const TensorView& view) { return view.elements() * size_of(view.dtype); }

// The driver copies pageable memory on one thread, page faults and all. Here all threads gather a part of the source
// into one pinned buffer while the GPU reads the part before it from the other.
class Upload {
 public:
  Upload(void* to, backend::Queue queue) : to_(static_cast<std::byte*>(to)), queue_(queue) {}

  // Appends `view`, cut along its outermost axes into parts that fit a buffer.
  void append(const TensorView& view, int axis = 0) {  // NOLINT(misc-no-recursion): once for each axis
    if (bytes_of(view) <= kBounceBytes) {
      send(view);
      return;
    }
    const std::int64_t size = view.shape[axis];
    const std::int64_t step = std::max<std::int64_t>(kBounceBytes / (bytes_of(view) / size), 1);
    for (std::int64_t first = 0; first < size; first += step) {
      append(view.slice(axis, first, std::min(step, size - first)), axis + 1);
    }
  }

 private:
  // Pinning is slow, so a thread keeps its pair of buffers.
  static std::byte* buffers() {
    thread_local const std::unique_ptr<void, decltype(&cudaFreeHost)> kPinned(
        [] {
          void* memory = nullptr;
          check(cudaHostAlloc(&memory, 2 * kBounceBytes, cudaHostAllocPortable), "pin host memory");
          return memory;
        }(),
        cudaFreeHost);
    return static_cast<std::byte*>(kPinned.get());
  }

  void send(const TensorView& part) {
    std::byte* const buffer = buffers() + (parts_++ % 2 * kBounceBytes);
    copy(part, MutableView::dense(buffer, part.dtype, part.sizes()));
    wait_for(queue_);  // frees the other buffer for the next part
    check(cudaMemcpyAsync(to_, buffer, static_cast<std::size_t>(bytes_of(part)), cudaMemcpyHostToDevice,
                          native(queue_.stream)),
          "copy to a GPU");
    to_ += bytes_of(part);
  }

  std::byte* to_;
  backend::Queue queue_;
  std::int64_t parts_ = 0;
};

}  // namespace

std::shared_ptr<void> allocate(Device device, std::size_t bytes) {
  const DeviceScope scope(device);
  void* memory = nullptr;
  if (const cudaError_t status = cudaMalloc(&memory, bytes); status != cudaSuccess) {
    check(status, fmt::format("allocate {} bytes on {}", bytes, to_string(device)).c_str());
  }
  // cudaFree finds the device from the pointer. It fails only when the process is ending or the GPU is lost.
  return {memory, [](void* pointer) { cudaFree(pointer); }};
}

void copy_bytes(const void* from, void* to, std::size_t bytes, backend::Queue queue) {
  const DeviceScope scope(queue.device);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(queue.stream)), "copy to or from a GPU");
  wait_for(queue);
}

void upload(const TensorView& from, void* to, backend::Queue queue) {
  if (from.is_dense() && bytes_of(from) < kBounceBytes / 8) {
    copy_bytes(from.data, to, static_cast<std::size_t>(bytes_of(from)), queue);
    return;
  }
  const DeviceScope scope(queue.device);
  Upload(to, queue).append(from);
  wait_for(queue);
}

}  // namespace moefuse::cuda
