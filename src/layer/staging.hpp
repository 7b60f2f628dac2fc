// Brings weights to a bank's device, a batch of experts at a time, through one buffer.
#pragma once

#include <cstddef>

#include "backend/backend.hpp"

namespace moefuse::layer {

// The buffer holds at least one expert, however large.
inline constexpr std::size_t kStagingBytes = std::size_t{64} << 20;

// The stream on which to copy `view` so that the copy follows the queue's work. A copy from another GPU runs on
// that GPU's default stream, so in that case this waits for the queue.
Stream stream_to_read(const TensorView& view, backend::Queue queue);

class Staging {
 public:
  // `weights` hold at least one expert, have passed describe_weights, and must outlive this.
  Staging(const ExpertWeights& weights, backend::Queue queue, std::size_t budget = kStagingBytes);

  // One, if nothing has to be copied.
  [[nodiscard]] int batches() const { return (experts_ + batch_experts_ - 1) / batch_experts_; }
  [[nodiscard]] int first_expert(int batch) const { return batch * batch_experts_; }

  // A batch's weights on the device, which the next batch overwrites in stream order.
  const ExpertWeights& fetch(int batch);

 private:
  [[nodiscard]] std::size_t bytes_to_copy(const TensorView& view) const;
  [[nodiscard]] std::size_t bytes_to_copy(int experts) const;

  const ExpertWeights& source_;
  backend::Queue queue_;
  int experts_;
  int batch_experts_;
  Tensor buffer_;
  int staged_batch_ = -1;
  ExpertWeights staged_;
};

}  // namespace moefuse::layer
