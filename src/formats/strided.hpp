// Reads and writes single elements of a type known only at run time.
#pragma once

#include <cstdint>

#include "formats/floats.hpp"
#include "formats/matrix.hpp"

namespace moefuse::formats {

MOEFUSE_HD std::int64_t offset_of(const Strided& tensor, std::int64_t outer, std::int64_t row, std::int64_t col) {
  return (outer * tensor.outer_stride) + (row * tensor.row_stride) + (col * tensor.col_stride);
}

// Tensors mapped from a file may start at any byte, so the host assumes no alignment.
template <class T>
MOEFUSE_HD T load_as(const void* data, std::int64_t offset) {
#ifdef __CUDA_ARCH__
  return static_cast<const T*>(data)[offset];
#else
  T value;
  __builtin_memcpy(&value, static_cast<const char*>(data) + (offset * std::int64_t{sizeof(T)}), sizeof(T));
  return value;
#endif
}

template <class T>
MOEFUSE_HD void store_as(void* data, std::int64_t offset, T value) {
#ifdef __CUDA_ARCH__
  static_cast<T*>(data)[offset] = value;
#else
  __builtin_memcpy(static_cast<char*>(data) + (offset * std::int64_t{sizeof(T)}), &value, sizeof(T));
#endif
}

MOEFUSE_HD float load_float(const void* data, DType dtype, std::int64_t offset) {
  switch (dtype) {
    case DType::kF32: return load_as<float>(data, offset);
    case DType::kBF16: return bf16_to_float(load_as<std::uint16_t>(data, offset));
    case DType::kF16: return f16_to_float(load_as<std::uint16_t>(data, offset));
    case DType::kE8M0: return e8m0_to_float(load_as<std::uint8_t>(data, offset));
    default: return e4m3_to_float(load_as<std::uint8_t>(data, offset));
  }
}

MOEFUSE_HD float load_float(const Strided& tensor, std::int64_t outer, std::int64_t row = 0, std::int64_t col = 0) {
  return load_float(tensor.data, tensor.dtype, offset_of(tensor, outer, row, col));
}

MOEFUSE_HD std::int64_t load_int(const Strided& tensor, std::int64_t outer, std::int64_t row = 0,
                                 std::int64_t col = 0) {
  const std::int64_t offset = offset_of(tensor, outer, row, col);
  switch (tensor.dtype) {
    case DType::kI32: return load_as<std::int32_t>(tensor.data, offset);
    case DType::kI64: return load_as<std::int64_t>(tensor.data, offset);
    default: return load_as<std::uint8_t>(tensor.data, offset);
  }
}

MOEFUSE_HD void store_float(void* data, DType dtype, std::int64_t offset, float value) {
  switch (dtype) {
    case DType::kF32: store_as(data, offset, value); break;
    case DType::kBF16: store_as(data, offset, float_to_bf16(value)); break;
    case DType::kF16: store_as(data, offset, float_to_f16(value)); break;
    case DType::kE8M0: store_as(data, offset, float_to_e8m0(value)); break;
    default: store_as(data, offset, float_to_e4m3(value)); break;
  }
}

}  // namespace moefuse::formats
