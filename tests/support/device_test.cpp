#include "support/device_test.hpp"

namespace moefuse::test {

std::vector<Device> available_gpus() {
  std::vector<Device> devices = available_devices();
  std::erase(devices, Device::cpu());
  return devices;
}

std::string device_label(const ::testing::TestParamInfo<Device>& info) {
  return info.param.is_cuda() ? "cuda" + std::to_string(info.param.index) : "cpu";
}

}  // namespace moefuse::test
