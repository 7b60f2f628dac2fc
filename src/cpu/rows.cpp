#include "cpu/rows.hpp"

#include "formats/strided.hpp"

namespace moefuse::cpu {
namespace {

// The type is a template argument so that the loops vectorize.
template <DType kType>
void load(const void* data, std::int64_t offset, std::span<float> values) {
  for (float& value : values) value = formats::load_float(data, kType, offset++);
}

template <DType kType>
void store(void* data, std::int64_t offset, std::span<const float> values) {
  for (const float value : values) formats::store_float(data, kType, offset++, value);
}

}  // namespace

void load_row(const backend::Rows& rows, std::int64_t row, int first_col, std::span<float> values) {
  const std::int64_t offset = (row * rows.stride) + first_col;
  switch (rows.dtype) {
    case DType::kF32: return load<DType::kF32>(rows.data, offset, values);
    case DType::kBF16: return load<DType::kBF16>(rows.data, offset, values);
    case DType::kF16: return load<DType::kF16>(rows.data, offset, values);
    default: return load<DType::kE4M3>(rows.data, offset, values);
  }
}

void store_row(const backend::MutableRows& rows, std::int64_t row, int first_col, std::span<const float> values) {
  const std::int64_t offset = (row * rows.stride) + first_col;
  switch (rows.dtype) {
    case DType::kF32: return store<DType::kF32>(rows.data, offset, values);
    case DType::kBF16: return store<DType::kBF16>(rows.data, offset, values);
    default: return store<DType::kF16>(rows.data, offset, values);
  }
}

}  // namespace moefuse::cpu
