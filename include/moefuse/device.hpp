// Where tensors live and work runs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace moefuse {

struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda };
  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {.kind = Kind::kCuda, .index = index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return kind == Kind::kCuda; }
  friend constexpr bool operator==(Device, Device) = default;
};

// A cudaStream_t; null is the default stream. CPU work ignores it and is done when the call returns.
struct Stream {
  void* handle = nullptr;
};

// The CPU, then every GPU that this build can run on.
std::vector<Device> available_devices();

// "cpu", "cuda" or "cuda:1".
Device parse_device(std::string_view text);
std::string to_string(Device device);

// The processor's product name.
std::string device_name(Device device);

void synchronize(Device device, Stream stream = {});

}  // namespace moefuse
