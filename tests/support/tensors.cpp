#include "support/tensors.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <numbers>

#include "formats/floats.hpp"
#include "reference/host_tensor.hpp"

namespace moefuse::test {
namespace {

constexpr std::uint64_t kStep = 0x9E37'79B9'7F4A'7C15;

// SplitMix64's finalizer. Any element of a stream can be had from its index alone.
std::uint64_t scramble(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58'476D'1CE4'E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D0'49BB'1331'11EB;
  return bits ^ (bits >> 31);
}

// Looking a value up is many times faster than making one.
const std::vector<float> kGaussians = [] {
  Random random(0);
  std::vector<float> values(1 << 16);
  for (float& value : values) {
    const double radius = std::sqrt(-2 * std::log(1 - random.uniform(0, 1)));
    value = static_cast<float>(radius * std::cos(random.uniform(0, 2 * std::numbers::pi)));
  }
  return values;
}();

void store(const MutableView& tensor, std::int64_t offset, double value) {
  const auto put = [&]<class T>(T stored) { static_cast<T*>(tensor.data)[offset] = stored; };
  const auto single = static_cast<float>(value);
  switch (tensor.dtype) {
    case DType::kF32: return put(single);
    case DType::kF16: return put(formats::float_to_f16(single));
    case DType::kBF16: return put(formats::float_to_bf16(single));
    case DType::kE4M3: return put(formats::float_to_e4m3(single));
    case DType::kE8M0: return put(static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(single) >> 23));
    case DType::kU8: return put(static_cast<std::uint8_t>(value));
    case DType::kI32: return put(static_cast<std::int32_t>(value));
    case DType::kI64: return put(static_cast<std::int64_t>(value));
  }
}

std::size_t bytes_of(const TensorView& tensor) { return tensor.elements() * size_of(tensor.dtype); }

}  // namespace

std::uint64_t Random::next() { return scramble(state_ += kStep); }

int Random::between(int least, int most) { return least + static_cast<int>(next() % (most - least + 1)); }

double Random::uniform(double least, double most) {
  return least + (most - least) * std::ldexp(static_cast<double>(next() >> 11), -53);
}

Tensor random_tensor(DType dtype, const Shape& shape, Random& random, double size, Data data) {
  const Tensor tensor(dtype, shape);
  const std::uint64_t seed = random.next();
  const std::int64_t count = tensor.view().elements();
#pragma omp parallel for if (count > (1 << 16))
  for (std::int64_t i = 0; i < count; ++i) {
    const std::uint64_t bits = scramble(seed + i * kStep);
    double value = kGaussians[bits % (1 << 16)] * size;
    if (data == Data::kOutliers && (bits >> 16) % 100 == 0) value *= 12;
    store(tensor, i, data == Data::kSameSigned ? std::abs(value) : value);
  }
  return tensor;
}

Tensor tensor_from(DType dtype, const Shape& shape, const std::function<double(std::int64_t)>& value) {
  const Tensor tensor(dtype, shape);
  const std::int64_t count = tensor.view().elements();
  for (std::int64_t i = 0; i < count; ++i) store(tensor, i, value(i));
  return tensor;
}

Tensor uniform_tensor(DType dtype, const Shape& shape, Random& random, double least, double most) {
  return tensor_from(dtype, shape, [&](std::int64_t) { return random.uniform(least, most); });
}

Tensor tensor_of(DType dtype, const Shape& shape, const std::vector<double>& values) {
  return tensor_from(dtype, shape, [&](std::int64_t i) { return values[i % values.size()]; });
}

Tensor zeros(DType dtype, const Shape& shape) {
  const Tensor tensor(dtype, shape);
  std::ranges::fill(tensor.values<std::uint8_t>(), 0);
  return tensor;
}

MutableView writable(const TensorView& tensor) {
  return {const_cast<void*>(tensor.data), tensor.dtype, tensor.device, tensor.rank, tensor.shape, tensor.strides};
}

void set_element(const TensorView& tensor, const Extents& index, double value) {
  std::int64_t offset = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) offset += index[axis] * tensor.strides[axis];
  store(writable(tensor), offset, value);
}

void edit_elements(const TensorView& tensor, const std::function<double(const Extents&, double)>& edit) {
  const reference::HostTensor old(tensor);
  Extents index{};
  for (std::int64_t left = tensor.elements(); left > 0; --left) {
    set_element(tensor, index, edit(index, old(index[0], index[1], index[2])));
    for (int axis = tensor.rank - 1; axis >= 0 && ++index[axis] == tensor.shape[axis]; --axis) index[axis] = 0;
  }
}

void tile(const TensorView& pattern, const MutableView& tensor) {
  copy(pattern, tensor.slice(0, 0, pattern.shape[0]));
  for (std::int64_t done = pattern.shape[0]; done < tensor.shape[0]; done *= 2) {
    const std::int64_t count = std::min(done, tensor.shape[0] - done);
    copy(tensor.slice(0, 0, count), tensor.slice(0, done, count));
  }
}

void poison(const MutableView& tensor) {
  if (!tensor.is_dense()) return copy(poisoned(tensor.dtype, {tensor.sizes().begin(), tensor.sizes().end()}), tensor);
  const auto size = static_cast<std::int64_t>(bytes_of(tensor));
  if (!tensor.device.is_cuda()) {
    std::fill_n(static_cast<std::uint8_t*>(tensor.data), size, kPoison);
    return;
  }
  const MutableView bytes = MutableView::dense(tensor.data, DType::kU8, {size}, tensor.device);
  tile(poisoned(DType::kU8, {std::min<std::int64_t>(size, 1 << 18)}), bytes);
}

Tensor poisoned(DType dtype, const Shape& shape, Device device) {
  const Tensor tensor(dtype, shape, device);
  poison(tensor);
  return tensor;
}

::testing::AssertionResult same_bits(const TensorView& actual, const TensorView& expected) {
  if (actual.dtype != expected.dtype || !std::ranges::equal(actual.sizes(), expected.sizes())) {
    return ::testing::AssertionFailure() << "the types or shapes differ";
  }
  const Tensor left = copy_to(actual, Device::cpu());
  const Tensor right = copy_to(expected, Device::cpu());
  const std::span<const std::uint8_t> bytes = left.values<const std::uint8_t>();
  const auto first = std::ranges::mismatch(bytes, right.values<const std::uint8_t>()).in1;
  if (first == bytes.end()) return ::testing::AssertionSuccess();
  const std::int64_t element = (first - bytes.begin()) / size_of(actual.dtype);
  const std::int64_t cols = actual.shape[actual.rank - 1];
  return ::testing::AssertionFailure() << "the bits first differ at row " << element / cols << ", column "
                                       << element % cols;
}

}  // namespace moefuse::test
