#include "layer/staging.hpp"

#include <algorithm>

#include "layer/weights.hpp"
#include "layer/workspace.hpp"

namespace moefuse::layer {
namespace {

// A matrix that is stored transposed stays so: its bytes then move in bulk, and packing reads any strides.
TensorView copy_into(std::byte* memory, const TensorView& view, backend::Queue queue) {
  const bool transposed = view.rank == 3 && view.strides[1] == 1 && view.strides[2] > 1;
  const TensorView from = transposed ? view.transposed(1, 2) : view;
  const MutableView to = MutableView::dense(memory, from.dtype, from.sizes(), queue.device);
  copy(from, to, stream_to_read(from, queue));
  return transposed ? to.transposed(1, 2) : to;
}

}  // namespace

Stream stream_to_read(const TensorView& view, backend::Queue queue) {
  if (!view.device.is_cuda() || !queue.device.is_cuda() || view.device == queue.device) return queue.stream;
  synchronize(queue.device, queue.stream);
  return {};
}

Staging::Staging(const ExpertWeights& weights, backend::Queue queue, std::size_t budget)
    : source_(weights), queue_(queue), experts_(static_cast<int>(weights.up.experts())), batch_experts_(experts_) {
  const std::size_t per_expert = bytes_to_copy(1);
  if (per_expert == 0) return;
  batch_experts_ = static_cast<int>(std::clamp<std::size_t>(budget / per_expert, 1, experts_));
  buffer_ = Tensor(DType::kU8, {static_cast<std::int64_t>(bytes_to_copy(batch_experts_))}, queue.device);
}

std::size_t Staging::bytes_to_copy(const TensorView& view) const {
  if (!view.present() || view.device == queue_.device) return 0;
  return round_up_to_alignment(view.elements() * size_of(view.dtype));
}

std::size_t Staging::bytes_to_copy(int experts) const {
  const ExpertWeights weights = source_.slice_experts(0, experts);
  std::size_t bytes = 0;
  for_each_tensor(weights, [&](std::string_view, const TensorView& view) { bytes += bytes_to_copy(view); });
  return bytes;
}

const ExpertWeights& Staging::fetch(int batch) {
  if (batch == staged_batch_) return staged_;
  staged_ = source_.slice_experts(first_expert(batch), std::min(batch_experts_, experts_ - first_expert(batch)));
  auto* next = static_cast<std::byte*>(buffer_.view().data);
  for_each_tensor(staged_, [&](std::string_view, TensorView& view) {
    const std::size_t bytes = bytes_to_copy(view);
    if (bytes == 0) return;
    view = copy_into(next, view, queue_);
    next += bytes;
  });
  staged_batch_ = batch;
  return staged_;
}

}  // namespace moefuse::layer
