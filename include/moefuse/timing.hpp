// Times work on a device without the cost of launching it.
#pragma once

#include <functional>
#include <vector>

#include "moefuse/device.hpp"

namespace moefuse {

// The microseconds that each of `runs` runs of `work` takes, after one that is not timed.
//
// On a GPU, `work` is called once, to be captured in a CUDA graph: it must use the stream it is given, and neither
// allocate nor synchronize. The graph's replays are timed by events. On the CPU it is called for every run.
std::vector<double> time_runs(Device device, int runs, const std::function<void(Stream)>& work);

}  // namespace moefuse
