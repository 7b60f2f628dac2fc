// Validated weights in a checkpoint's layout, as plain data that host and device code both read.
#pragma once

#include <cstdint>

#include "moefuse/quantized.hpp"

namespace moefuse::formats {

// Up to three axes; strides count elements. Null `data` is a tensor left out.
struct Strided {
  const void* data = nullptr;
  DType dtype = DType::kU8;  // never a U8 standing in for E4M3 or E8M0
  std::int64_t outer_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t col_stride = 0;
};

// E matrices [rows, cols]. A format's traits read codes and scales from it.
struct Matrix {
  Format format = Format::kBF16;
  int experts = 0;
  int rows = 0;
  int cols = 0;  // weights, not bytes
  Strided data;
  Strided scales;
  Strided global_scale;  // [E], along outer_stride
  BlockShape block;
  Origin origin;
  int swizzled_cols = 0;  // the padded count of scale columns under the 128x4 swizzle; 0 for plain scales
  bool unpacked_codes = false;
};

}  // namespace moefuse::formats
