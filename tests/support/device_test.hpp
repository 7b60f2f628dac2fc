// Runs a suite on every device present. Test names end in the device, so --gtest_filter='*cuda*' picks the GPU's.
#pragma once

#include <gtest/gtest.h>

#include <ostream>
#include <string>
#include <vector>

#include "moefuse/device.hpp"

namespace moefuse {
inline void PrintTo(Device device, std::ostream* out) { *out << to_string(device); }
}  // namespace moefuse

namespace moefuse::test {

class DeviceTest : public ::testing::TestWithParam<Device> {
 protected:
  static Device device() { return GetParam(); }
};

std::vector<Device> available_gpus();

// "cpu" or "cuda0".
std::string device_label(const ::testing::TestParamInfo<Device>& info);

}  // namespace moefuse::test

// NOLINTBEGIN(bugprone-macro-parentheses): a class name cannot take them
#define MOEFUSE_SUITE_ON(Suite, devices)                \
  class Suite : public ::moefuse::test::DeviceTest {};  \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite); \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(devices), ::moefuse::test::device_label)
// NOLINTEND(bugprone-macro-parentheses)

// Each declares a suite for TEST_P(Suite, Name), in which device() is the device under test.
#define MOEFUSE_DEVICE_SUITE(Suite) MOEFUSE_SUITE_ON(Suite, ::moefuse::available_devices())
#define MOEFUSE_GPU_SUITE(Suite) MOEFUSE_SUITE_ON(Suite, ::moefuse::test::available_gpus())
