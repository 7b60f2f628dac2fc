// The work on whole tensors that is the same code on every device. Arguments are already validated.
#pragma once

#include <cstdint>

#include "backend/backend.hpp"
#include "formats/matrix.hpp"
#include "moefuse/tensor.hpp"

namespace moefuse::core {

enum class Fault : std::uint8_t { kNotFinite, kNoSuchCode, kInexactScale, kScaleRatio };

// Tasks report a bad weight by lowering one word to (the weight's index) * kFaultKinds + (its fault), so that the
// first one wins in whatever order they run.
using FaultWord = unsigned long long;  // NOLINT(google-runtime-int): the type of CUDA's atomicMin
inline constexpr FaultWord kNoFault = ~FaultWord{0};
inline constexpr int kFaultKinds = 4;

struct QuantizeCall {
  formats::Strided weights;
  formats::Matrix result;  // describes the three dense outputs below
  std::uint8_t* data = nullptr;
  void* scales = nullptr;
  float* wide_scales = nullptr;  // the global scales, or `scales` again if those are per block
  std::int64_t wide_count = 0;
  FaultWord* fault = nullptr;
};

// On a GPU each call only queues its work.
class Elementwise : public backend::Interface<Elementwise> {
 public:
  // Between views of rank kMaxRank, of one type or of two float types.
  virtual void copy(const TensorView& from, const MutableView& to, backend::Queue queue) const = 0;
  virtual void fill_normal(const MutableView& tensor, std::uint64_t seed, float deviation,
                           backend::Queue queue) const = 0;
  virtual void quantize(const QuantizeCall& call, backend::Queue queue) const = 0;
  virtual void dequantize(const formats::Matrix& matrix, float* out, backend::Queue queue) const = 0;
  virtual void find_bad_weight(const formats::Matrix& matrix, FaultWord* fault, backend::Queue queue) const = 0;
};

const Elementwise& cpu_elementwise();
const Elementwise& cuda_elementwise();

inline const Elementwise& elementwise_on(Device device) {
  return device.is_cuda() ? cuda_elementwise() : cpu_elementwise();
}

}  // namespace moefuse::core
