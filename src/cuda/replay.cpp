// Times the replays of a CUDA graph.
#include <cstddef>
#include <memory>
#include <type_traits>
#include <vector>

#include "cuda/gpu.hpp"
#include "cuda/runtime.hpp"

namespace moefuse::cuda {
namespace {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

Owned<cudaGraphExec_t> capture(cudaStream_t stream, const std::function<void(Stream)>& work) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "start capturing a graph");
  cudaGraph_t graph = nullptr;
  try {
    work({stream});
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "capture a graph");
  const Owned<cudaGraph_t> captured(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph), "instantiate a graph");
  return {executable, cudaGraphExecDestroy};
}

}  // namespace

std::vector<double> time_replays(Device device, int runs, const std::function<void(Stream)>& work) {
  const DeviceScope scope(device);
  check(cudaDeviceSynchronize(), "finish the work on a GPU");  // the new stream waits for no other
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  const Owned<cudaStream_t> owned_stream(stream, cudaStreamDestroy);
  const Owned<cudaGraphExec_t> graph = capture(stream, work);

  std::vector<Owned<cudaEvent_t>> ends;
  for (int run = 0; run <= runs; ++run) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "create an event");
    ends.emplace_back(event, cudaEventDestroy);
  }
  // All replays are queued at once, so that the GPU does not wait for the host between them.
  for (const auto& end : ends) {
    check(cudaGraphLaunch(graph.get(), stream), "replay a graph");
    check(cudaEventRecord(end.get(), stream), "record an event");
  }
  wait_for({.device = device, .stream = {stream}});

  std::vector<double> microseconds;
  for (std::size_t run = 1; run < ends.size(); ++run) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, ends[run - 1].get(), ends[run].get()), "read an event");
    microseconds.push_back(1e3 * milliseconds);
  }
  return microseconds;
}

}  // namespace moefuse::cuda
