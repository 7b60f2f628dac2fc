#include "moefuse/device.hpp"

#include <fmt/core.h>

#include <charconv>
#include <fstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/gpu.hpp"

namespace moefuse {
namespace {

std::string cpu_name() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

}  // namespace

std::vector<Device> available_devices() {
  std::vector<Device> devices = cuda::usable_gpus();
  devices.insert(devices.begin(), Device::cpu());
  return devices;
}

Device parse_device(std::string_view text) {
  if (text == "cpu") return Device::cpu();
  if (text == "cuda") return Device::cuda();
  if (constexpr std::string_view kPrefix = "cuda:"; text.starts_with(kPrefix)) {
    const char* const end = std::to_address(text.end());
    int index = -1;
    if (std::from_chars(text.data() + kPrefix.size(), end, index).ptr == end && index >= 0) return Device::cuda(index);
  }
  throw std::invalid_argument(fmt::format("device is '{}'; expected cpu, cuda or cuda:N", text));
}

std::string to_string(Device device) { return device.is_cuda() ? fmt::format("cuda:{}", device.index) : "cpu"; }

std::string device_name(Device device) { return device.is_cuda() ? cuda::gpu_name(device) : cpu_name(); }

void synchronize(Device device, Stream stream) {
  if (device.is_cuda()) cuda::wait_for({.device = device, .stream = stream});
}

}  // namespace moefuse
