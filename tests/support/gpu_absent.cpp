#include "moefuse/error.hpp"
#include "support/gpu.hpp"

namespace moefuse::test::gpu {
namespace {

[[noreturn]] void absent() { throw DeviceError("the tests were built without CUDA"); }

}  // namespace

int count_sms(Device) { absent(); }
std::int64_t free_bytes(Device) { absent(); }
std::shared_ptr<void> new_stream(Device) { absent(); }
std::function<void()> capture(Device, Stream, const std::function<void()>&) { absent(); }
void count_differences(const MutableView&, const TensorView&, const MutableView&, Stream) { absent(); }
bool finishes_while_sms_are_held(Device, int, const std::function<void()>&) { absent(); }

}  // namespace moefuse::test::gpu
