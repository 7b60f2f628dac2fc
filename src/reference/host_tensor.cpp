#include "reference/host_tensor.hpp"

#include <bit>
#include <cstddef>
#include <cstring>
#include <vector>

#include "reference/numbers.hpp"
#include "reference/reference.hpp"

namespace moefuse::reference {
namespace {

template <class Decode>
std::vector<double> tabulate(std::uint32_t codes, Decode decode) {
  std::vector<double> table(codes);
  for (std::uint32_t code = 0; code < codes; ++code) table[code] = decode(code);
  return table;
}

const std::vector<double> kF16Values = tabulate(1U << 16, [](std::uint32_t code) { return kF16.decode(code); });
const std::vector<double> kE4M3Values = tabulate(1U << 8, [](std::uint32_t code) { return kE4M3.decode(code); });
const std::vector<double> kE8M0Values = tabulate(1U << 8, decode_e8m0);

template <class Stored, class Decode>
void decode_run(const std::byte* first, std::int64_t stride, std::span<double> out, Decode decode) {
  for (std::size_t n = 0; n < out.size(); ++n) {
    Stored stored;  // a mapped file need not align its tensors
    std::memcpy(&stored, first + static_cast<std::int64_t>(n * sizeof(Stored)) * stride, sizeof(Stored));
    out[n] = decode(stored);
  }
}

// Decodes elements `stride` apart, from element `offset`.
void decode_run(const TensorView& view, std::int64_t offset, std::int64_t stride, std::span<double> out) {
  const std::byte* first = static_cast<const std::byte*>(view.data) + offset * size_of(view.dtype);
  const auto number = [](auto stored) { return static_cast<double>(stored); };
  const auto bf16 = [](std::uint32_t bits) { return std::bit_cast<float>(bits << 16); };
  const auto look_up = [](const std::vector<double>& table) {
    return [values = table.data()](std::uint32_t bits) { return values[bits]; };
  };
  switch (view.dtype) {
    case DType::kF32: return decode_run<float>(first, stride, out, number);
    case DType::kF16: return decode_run<std::uint16_t>(first, stride, out, look_up(kF16Values));
    case DType::kBF16: return decode_run<std::uint16_t>(first, stride, out, bf16);
    case DType::kE4M3: return decode_run<std::uint8_t>(first, stride, out, look_up(kE4M3Values));
    case DType::kE8M0: return decode_run<std::uint8_t>(first, stride, out, look_up(kE8M0Values));
    case DType::kU8: return decode_run<std::uint8_t>(first, stride, out, number);
    case DType::kI32: return decode_run<std::int32_t>(first, stride, out, number);
    case DType::kI64: return decode_run<std::int64_t>(first, stride, out, number);
  }
}

}  // namespace

HostTensor::HostTensor(const TensorView& tensor, DType byte_type) : view_(tensor) {
  if (tensor.device.is_cuda()) {
    fetched_ = copy_to(tensor, Device::cpu());
    view_ = fetched_;
  }
  if (view_.dtype == DType::kU8) view_.dtype = byte_type;
}

double HostTensor::operator()(std::int64_t i, std::int64_t j, std::int64_t k) const {
  double value = 0;
  decode_run(view_, i * view_.strides[0] + j * view_.strides[1] + k * view_.strides[2], 0, {&value, 1});
  return value;
}

void HostTensor::read_row(std::int64_t i, std::int64_t j, std::span<double> out) const {
  decode_run(view_, i * view_.strides[0] + j * view_.strides[1], view_.strides[2], out);
}

TensorView pick(const TensorView& tensor, std::int64_t index) {
  return tensor.present() ? tensor.slice(0, index, 1) : tensor;
}

Sample spread_sample(std::int64_t tokens, std::int64_t count) {
  count = std::min(count, tokens);
  Sample sample(count);
  for (std::int64_t i = 0; i < count; ++i) sample[i] = count == 1 ? tokens - 1 : i * (tokens - 1) / (count - 1);
  return sample;
}

Matrix read(const TensorView& tensor, const Sample& sample) {
  const std::int64_t cols = tensor.rank == 1 ? 1 : tensor.shape[1];
  Matrix matrix(sample.empty() ? tensor.shape[0] : std::ssize(sample), cols);
  if (sample.empty()) {
    const HostTensor whole(tensor.batched());
    for (std::int64_t row = 0; row < matrix.rows(); ++row) whole.read_row(0, row, matrix[row]);
  } else {
    for (std::int64_t row = 0; row < matrix.rows(); ++row) {
      HostTensor(pick(tensor, sample[row]).batched()).read_row(0, 0, matrix[row]);
    }
  }
  return matrix;
}

}  // namespace moefuse::reference
