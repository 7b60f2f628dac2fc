#include "checkpoint/batch.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace moefuse::checkpoint {
namespace {

constexpr std::int64_t kBatchBytes = 32 << 20;
constexpr std::int64_t kPartAlignment = 64;

// Every tensor that a checkpoint gives an expert, absent ones too.
template <class Weights>
auto parts_of(Weights& weights) {
  std::vector parts{&weights.gate_bias, &weights.up_bias, &weights.down_bias, &weights.down_input_scale};
  for (auto* matrix : {weights.gate ? &*weights.gate : nullptr, &weights.up, &weights.down}) {
    if (matrix != nullptr) parts.insert(parts.end(), {&matrix->data, &matrix->scales, &matrix->global_scale});
  }
  return parts;
}

std::int64_t room_for(const TensorView& part) {
  const std::int64_t bytes = part.present() ? part.elements() * size_of(part.dtype) : 0;
  return (bytes + kPartAlignment - 1) / kPartAlignment * kPartAlignment;
}

bool alike(const ExpertWeights& a, const ExpertWeights& b) {
  const auto same = [](const TensorView* x, const TensorView* y) {
    return x->dtype == y->dtype && x->shape == y->shape;
  };
  return std::ranges::equal(parts_of(a), parts_of(b), same);
}

}  // namespace

ExpertWeights Batcher::next(std::span<const ExpertWeights> experts) {
  ExpertWeights batch = experts[0];
  std::int64_t expert_bytes = 0;
  for (const TensorView* part : parts_of(batch)) expert_bytes += room_for(*part);
  const std::int64_t most = std::min<std::int64_t>(kBatchBytes / expert_bytes, std::ssize(experts));
  std::int64_t count = 1;
  while (count < most && alike(batch, experts[count])) ++count;
  // Copying a transposed matrix here would be slower than packing it as it is.
  if (count == 1 || batch.up.data.strides[2] != 1) return batch;

  if (!buffer_.view().present()) buffer_ = Tensor(DType::kU8, {kBatchBytes});
  auto* unused = static_cast<std::byte*>(buffer_.view().data);
  const std::vector<TensorView*> parts = parts_of(batch);
  for (std::size_t index = 0; index < parts.size(); ++index) {
    TensorView& part = *parts[index];
    if (!part.present()) continue;
    const std::int64_t bytes = count * room_for(part);
    part.shape[0] = count;
    const MutableView stack = MutableView::dense(unused, part.dtype, part.sizes());
    for (std::int64_t expert = 0; expert < count; ++expert) {
      copy(*parts_of(experts[expert])[index], stack.slice(0, expert, 1));
    }
    part = stack;
    unused += bytes;
  }
  return batch;
}

}  // namespace moefuse::checkpoint
