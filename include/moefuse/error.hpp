// What moefuse throws. A bad value is a std::invalid_argument; the rest are named here.
#pragma once

#include <stdexcept>

namespace moefuse {

// An argument whose element type cannot be used.
class TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// A checkpoint that cannot be read or written. The message names the file and the tensor.
class CheckpointError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A device that is absent or unsupported, or a driver call that failed.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class OutOfMemory : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

}  // namespace moefuse
