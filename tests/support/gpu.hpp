// What stress tests need from CUDA beyond the library's own API. Without CUDA these throw DeviceError.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "moefuse/tensor.hpp"

namespace moefuse::test::gpu {

int count_sms(Device device);
std::int64_t free_bytes(Device device);

// The handle of a stream that does not wait for the default one.
std::shared_ptr<void> new_stream(Device device);

// Captures what `work` enqueues on `stream`, and returns a function that enqueues one replay there.
std::function<void()> capture(Device device, Stream stream, const std::function<void()>& work);

// Enqueues a kernel that adds to `count` (I32 [1]) the 4-byte words in which two dense tensors differ, and poisons
// `actual` for the next call.
void count_differences(const MutableView& actual, const TensorView& expected, const MutableView& count, Stream stream);

// Runs `work` while another stream holds `sms` multiprocessors. A watchdog frees them after a few seconds, and then
// the result is false. `work` must neither load a kernel for the first time nor free memory: both wait for the device.
bool finishes_while_sms_are_held(Device device, int sms, const std::function<void()>& work);

}  // namespace moefuse::test::gpu
