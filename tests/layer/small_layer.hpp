// A small bank and a valid call to it, which tests bend out of shape.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "moefuse/experts.hpp"
#include "reference/reference.hpp"

namespace moefuse::test::layer {

using Sizes = std::initializer_list<std::int64_t>;

// Makes tensors on one device, and keeps them alive.
class Pool {
 public:
  explicit Pool(Device device) : device_(device) {}

  [[nodiscard]] Device device() const { return device_; }
  MutableView keep(const TensorView& tensor);
  MutableView empty(DType dtype, Sizes shape);
  MutableView normal(DType dtype, Sizes shape, float deviation = 1);
  MutableView floats(const std::vector<float>& values);
  MutableView ints(const std::vector<std::int32_t>& values);
  // I32 values from 0 to below `limit`.
  MutableView indices(Sizes shape, int limit);
  // Every byte is 0xFF.
  MutableView dirty_bytes(std::size_t count);
  Quantized matrix(Format format, int experts, int rows, int cols, BlockShape block = {});
  ExpertWeights experts(Format format, int experts, int hidden, int intermediate);

 private:
  Device device_;
  std::uint64_t seed_ = 0;
  std::vector<Tensor> tensors_;
};

struct Call {
  Input x;
  Routes routes;
  MutableView out;
  ForwardOptions options;
  Placement placement;
};

struct SmallLayer {
  static constexpr int kExperts = 4;
  static constexpr int kWidth = 128;
  static constexpr int kTokens = 5;
  static constexpr int kTopK = 2;

  explicit SmallLayer(Device device, Format format = Format::kBF16, const ExpertsOptions& options = {});

  void run(const Call& other) const;
  // Runs a call and compares its output with the oracle's.
  [[nodiscard]] ::testing::AssertionResult works(const Call& other) const;
  // After `edit`, the call throws `message` and writes nothing; the next call works.
  void expect_refusal(std::string_view message, const std::function<void(Call&)>& edit) const;

  Pool pool;
  ExpertWeights weights;
  Experts experts;
  Call call;
};

// `action` throws std::invalid_argument, with `message` as a part of what it says.
void expect_refusal(std::string_view message, const std::function<void()>& action);

::testing::AssertionResult agrees(const TensorView& out, const reference::Expected& expected,
                                  const reference::Sample& sample = {}, Precision precision = Precision::kBF16);

std::vector<std::uint8_t> bytes_of(const TensorView& tensor);

// The same memory, described falsely. Only for calls that are refused.
MutableView retyped(const TensorView& view, DType dtype);
MutableView reshaped(const TensorView& view, Sizes shape);
MutableView shifted(const TensorView& view, int bytes);
MutableView elsewhere(const TensorView& view);

}  // namespace moefuse::test::layer
