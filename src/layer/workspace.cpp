#include "layer/workspace.hpp"

#include <cstdint>
#include <utility>

#include "layer/checks.hpp"

namespace moefuse::layer {

void check_launch(const Launch& launch, Device device) {
  if (launch.workspace.present()) check_dense("workspace", launch.workspace, {DType::kU8}, {{"bytes"}}, device);
  if (launch.max_sms < 0) refuse("max_sms is {}, but must be positive, or 0 for all", launch.max_sms);
}

Workspace::Workspace(const Launch& launch, std::size_t bytes, Device device) : queue_{device, launch.stream} {
  if (!launch.workspace.present()) {
    owned_ = Tensor(DType::kU8, {static_cast<std::int64_t>(bytes)}, device);
    next_ = static_cast<std::byte*>(owned_.view().data);
    return;
  }
  if (std::cmp_less(launch.workspace.shape[0], with_room_to_align(bytes))) {
    refuse("workspace has {} bytes, but this call needs {}", launch.workspace.shape[0], with_room_to_align(bytes));
  }
  next_ = reinterpret_cast<std::byte*>(round_up_to_alignment(reinterpret_cast<std::uintptr_t>(launch.workspace.data)));
}

std::byte* Workspace::take(std::size_t bytes) { return std::exchange(next_, next_ + round_up_to_alignment(bytes)); }

void Workspace::finish() const {
  if (owned_.view().present()) synchronize(queue_.device, queue_.stream);
}

}  // namespace moefuse::layer
