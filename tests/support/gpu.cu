#include <cuda_runtime.h>

#include <cstddef>
#include <thread>

#include "moefuse/error.hpp"
#include "support/gpu.hpp"

namespace moefuse::test::gpu {
namespace {

constexpr int kMostSms = 512;
constexpr long long kWatchdogCycles = 5'000'000'000;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw DeviceError(cudaGetErrorString(status));
}

int attribute(Device device, cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device.index));
  return value;
}

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

__global__ void compare_and_poison(unsigned* actual, const unsigned* expected, std::int64_t words, int* count) {
  for (std::int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x) {
    if (actual[i] != expected[i]) atomicAdd(count, 1);
    actual[i] = ~0U;
  }
}

// In host memory that the GPU can reach.
struct Signals {
  int holding[kMostSms];
  int release;
  int timed_out;
};

// Launched with all of a multiprocessor's shared memory, so that no other block fits beside it.
__global__ void hold(volatile Signals* signals) {
  signals->holding[blockIdx.x] = 1;
  __threadfence_system();
  const long long start = clock64();
  while (signals->release == 0) {
    if (clock64() - start > kWatchdogCycles) {
      signals->timed_out = 1;
      return;
    }
    __nanosleep(100'000);
  }
}

}  // namespace

int count_sms(Device device) { return attribute(device, cudaDevAttrMultiProcessorCount); }

std::int64_t free_bytes(Device device) {
  check(cudaSetDevice(device.index));
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  return static_cast<std::int64_t>(free);
}

std::shared_ptr<void> new_stream(Device device) {
  check(cudaSetDevice(device.index));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

std::function<void()> capture(Device device, Stream stream, const std::function<void()>& work) {
  check(cudaSetDevice(device.index));
  // The global mode makes an allocation or a synchronization during the capture an error.
  check(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeGlobal));
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    cudaStreamEndCapture(native(stream), &graph);  // or every later test would fail too
    throw;
  }
  check(cudaStreamEndCapture(native(stream), &graph));
  const std::shared_ptr<CUgraph_st> graph_owner(graph, cudaGraphDestroy);
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiate(&instance, graph));
  const std::shared_ptr<CUgraphExec_st> owner(instance, cudaGraphExecDestroy);
  return [owner, stream] { check(cudaGraphLaunch(owner.get(), native(stream))); };
}

void count_differences(const MutableView& actual, const TensorView& expected, const MutableView& count, Stream stream) {
  check(cudaSetDevice(actual.device.index));
  compare_and_poison<<<64, 256, 0, native(stream)>>>(
      static_cast<unsigned*>(actual.data), static_cast<const unsigned*>(expected.data),
      actual.elements() * size_of(actual.dtype) / 4, static_cast<int*>(count.data));
  check(cudaGetLastError());
}

bool finishes_while_sms_are_held(Device device, int sms, const std::function<void()>& work) {
  const std::shared_ptr<void> stream = new_stream(device);
  Signals* memory = nullptr;
  check(cudaHostAlloc(&memory, sizeof(Signals), cudaHostAllocMapped));
  const std::shared_ptr<Signals> owner(memory, cudaFreeHost);
  *memory = {};
  volatile Signals* signals = memory;

  const int shared_bytes = attribute(device, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  check(cudaFuncSetAttribute(hold, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  hold<<<sms, 1, shared_bytes, native({stream.get()})>>>(signals);
  check(cudaGetLastError());
  for (int block = 0; block < sms; ++block) {
    while (signals->holding[block] == 0 && cudaStreamQuery(native({stream.get()})) == cudaErrorNotReady) {
      std::this_thread::yield();
    }
  }
  cudaGetLastError();  // "not ready" would stay on record
  work();
  signals->release = 1;
  check(cudaStreamSynchronize(native({stream.get()})));
  return signals->timed_out == 0;
}

}  // namespace moefuse::test::gpu
