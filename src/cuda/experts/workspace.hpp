// Carves a call's buffers out of the caller's workspace. The same code, run without memory, gives its size.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/calls.hpp"
#include "cuda/experts/params.hpp"

namespace moefuse::cuda {

class Workspace {
 public:
  explicit Workspace(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::size_t offset = bytes_;
    bytes_ += round_up(static_cast<std::size_t>(count) * sizeof(T), backend::kAlignment);
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + offset);
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  std::size_t bytes_ = 0;
};

constexpr bool is_quantized(Precision precision) {
  return precision != Precision::kBF16 && precision != Precision::kF16;
}
constexpr int operand_bytes(Precision precision) { return precision == Precision::kFP8 ? 1 : 2; }

// A job over `rows` rows of `in`, with room for what it writes.
inline InputJob input_job(const ExpertsOptions& options, Precision precision, const backend::Rows& in,
                          const Strided& given_scales, std::int64_t rows, int cols, Workspace& workspace) {
  const int padded = round_up(cols, kQuantizedRowStep);
  const QuantizeJob job{.precision = precision,
                        .power_of_two_scales = options.power_of_two_scales,
                        .cols = cols,
                        .in = static_cast<const std::byte*>(in.data),
                        .in_stride = in.stride * size_of(in.dtype),
                        .out = workspace.take<std::byte>(rows * padded * operand_bytes(precision)),
                        .scales = workspace.take<float>(rows)};
  return {job, options.input_scale, given_scales};
}

}  // namespace moefuse::cuda
