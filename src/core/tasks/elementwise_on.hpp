// Elementwise, written once over a device's way to run tasks: Runner::run(task, range, queue).
#pragma once

#include <cstdint>

#include "core/elementwise.hpp"
#include "core/tasks/bad_weights.hpp"
#include "core/tasks/quantize.hpp"
#include "core/tasks/tensors.hpp"
#include "formats/list.hpp"

namespace moefuse::core {

template <class Runner>
class ElementwiseOn final : public Elementwise {
 public:
  void copy(const TensorView& from, const MutableView& to, backend::Queue queue) const override {
    run(CopyElement{.from = from, .to = to}, queue);
  }

  void fill_normal(const MutableView& tensor, std::uint64_t seed, float deviation,
                   backend::Queue queue) const override {
    run(FillNormalPair{.data = tensor.data,
                       .dtype = tensor.dtype,
                       .elements = tensor.elements(),
                       .seed = seed,
                       .deviation = deviation},
        queue);
  }

  void quantize(const QuantizeCall& call, backend::Queue queue) const override {
    formats::visit(call.result.format, [&]<class T>(T) {
      if constexpr (T::kBlockScales || T::kGlobalScale) {
        const Range scales{.pieces = call.wide_count};
        Runner::run(ClearWideScale{call.wide_scales}, scales, queue);
        Runner::run(RaiseWideScale<T>{call}, runs_of<T>(call.result), queue);
        Runner::run(FinishWideScale<T>{call.wide_scales}, scales, queue);
      }
      Runner::run(EncodeRun<T>{call}, runs_of<T>(call.result), queue);
    });
  }

  void dequantize(const formats::Matrix& matrix, float* out, backend::Queue queue) const override {
    formats::visit(matrix.format, [&]<class T>(T) { run(DecodeEight<T>{.m = matrix, .out = out}, queue); });
  }

  void find_bad_weight(const formats::Matrix& matrix, FaultWord* fault, backend::Queue queue) const override {
    formats::visit(matrix.format, [&]<class T>(T) {
      run(CheckWeights<T>{.m = matrix, .fault = fault}, queue);
      if constexpr (T::kMaxScaleRatio > 0) run(CheckScaleRatio<T>{.m = matrix, .fault = fault}, queue);
    });
  }

 private:
  template <class Task>
  static void run(const Task& task, backend::Queue queue) {
    Runner::run(task, task.range(), queue);
  }
};

}  // namespace moefuse::core
