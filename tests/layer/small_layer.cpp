#include "layer/small_layer.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <stdexcept>

#include "moefuse/random.hpp"

namespace moefuse::test::layer {
namespace {

MutableView writable(const TensorView& view) {
  return {const_cast<void*>(view.data), view.dtype, view.device, view.rank, view.shape, view.strides};
}

}  // namespace

MutableView Pool::keep(const TensorView& tensor) { return tensors_.emplace_back(copy_to(tensor, device_)); }

MutableView Pool::empty(DType dtype, Sizes shape) { return tensors_.emplace_back(dtype, shape, device_); }

MutableView Pool::normal(DType dtype, Sizes shape, float deviation) {
  const MutableView tensor = empty(dtype, shape);
  fill_normal(tensor, ++seed_, deviation);
  return tensor;
}

MutableView Pool::floats(const std::vector<float>& values) {
  return keep(TensorView::dense(values.data(), DType::kF32, {std::ssize(values)}));
}

MutableView Pool::ints(const std::vector<std::int32_t>& values) {
  return keep(TensorView::dense(values.data(), DType::kI32, {std::ssize(values)}));
}

MutableView Pool::indices(Sizes shape, int limit) {
  const Tensor host(DType::kI32, shape);
  std::minstd_rand random(++seed_);
  for (std::int32_t& index : host.values<std::int32_t>()) index = static_cast<std::int32_t>(random() % limit);
  return keep(host);
}

MutableView Pool::dirty_bytes(std::size_t count) {
  const Tensor host(DType::kU8, {static_cast<std::int64_t>(count)});
  std::fill_n(host.values<std::uint8_t>().data(), count, std::uint8_t{0xFF});
  return keep(host);
}

Quantized Pool::matrix(Format format, int experts, int rows, int cols, BlockShape block) {
  const MutableView values = normal(DType::kF32, {experts, rows, cols}, 1 / std::sqrt(static_cast<float>(cols)));
  const QuantizedTensor quantized = quantize(values, format, {.block = block});
  tensors_.insert(tensors_.end(), {quantized.data, quantized.scales, quantized.global_scale});
  return quantized;
}

ExpertWeights Pool::experts(Format format, int experts, int hidden, int intermediate) {
  return {.gate = matrix(format, experts, intermediate, hidden),
          .up = matrix(format, experts, intermediate, hidden),
          .down = matrix(format, experts, hidden, intermediate)};
}

SmallLayer::SmallLayer(Device device, Format format, const ExpertsOptions& options)
    : pool(device),
      weights(pool.experts(format, kExperts, kWidth, kWidth)),
      experts(weights, options),
      call{.x = {.values = pool.normal(DType::kBF16, {kTokens, kWidth})},
           .routes = {pool.indices({kTokens, kTopK}, kExperts), pool.normal(DType::kF32, {kTokens, kTopK})},
           .out = pool.normal(DType::kBF16, {kTokens, kWidth}),
           .options = {.launch = {.workspace = pool.dirty_bytes(experts.workspace_bytes(kTokens, kTopK))}}} {}

void SmallLayer::run(const Call& other) const {
  experts.forward(other.x, other.routes, other.out, other.options, other.placement);
}

::testing::AssertionResult SmallLayer::works(const Call& other) const {
  const reference::Bank bank{.weights = weights, .options = experts.config().options, .placement = other.placement};
  const reference::Expected expected =
      reference::forward({&bank, 1}, other.x, other.routes, {.scale = other.options.scale, .add = other.options.add});
  run(other);
  return agrees(other.out, expected, {}, experts.config().precision());
}

void SmallLayer::expect_refusal(std::string_view message, const std::function<void(Call&)>& edit) const {
  Call bad = call;
  edit(bad);
  fill_normal(call.out, 0);
  const std::vector<std::uint8_t> before = bytes_of(call.out);
  layer::expect_refusal(message, [&] { run(bad); });
  EXPECT_TRUE(bytes_of(call.out) == before) << message;
  EXPECT_TRUE(works(call)) << "after: " << message;
}

void expect_refusal(std::string_view message, const std::function<void()>& action) {
  try {
    action();
    ADD_FAILURE() << "not refused: " << message;
  } catch (const std::invalid_argument& error) {
    EXPECT_NE(std::string_view(error.what()).find(message), std::string_view::npos)
        << "expected: " << message << "\n     got: " << error.what();
  }
}

::testing::AssertionResult agrees(const TensorView& out, const reference::Expected& expected,
                                  const reference::Sample& sample, Precision precision) {
  const auto result = reference::compare(reference::read(out, sample), expected, reference::bounds(precision));
  if (result.passed) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "relative error " << result.whole << ", and " << result.worst_row
                                       << " in the worst row";
}

std::vector<std::uint8_t> bytes_of(const TensorView& tensor) {
  const Tensor host = copy_to(tensor, Device::cpu());
  return {host.values<std::uint8_t>().begin(), host.values<std::uint8_t>().end()};
}

MutableView retyped(const TensorView& view, DType dtype) {
  MutableView result = writable(view);
  result.dtype = dtype;
  return result;
}

MutableView reshaped(const TensorView& view, Sizes shape) {
  return MutableView::dense(writable(view).data, view.dtype, shape, view.device);
}

MutableView shifted(const TensorView& view, int bytes) {
  MutableView result = writable(view);
  result.data = static_cast<std::byte*>(result.data) + bytes;
  return result;
}

MutableView elsewhere(const TensorView& view) {
  MutableView result = writable(view);
  result.device = view.device.is_cuda() ? Device::cpu() : Device::cuda();
  return result;
}

}  // namespace moefuse::test::layer
