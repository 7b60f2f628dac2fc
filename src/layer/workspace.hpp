// The scratch memory of one call: the caller's, or its own.
#pragma once

#include <algorithm>
#include <cstddef>

#include "backend/backend.hpp"
#include "layer/chunks.hpp"

namespace moefuse::layer {

constexpr std::size_t round_up_to_alignment(std::size_t bytes) {
  return (bytes + backend::kAlignment - 1) / backend::kAlignment * backend::kAlignment;
}

// What a caller must give, at any address, for `bytes` aligned ones to lie inside it.
constexpr std::size_t with_room_to_align(std::size_t bytes) { return bytes == 0 ? 0 : bytes + backend::kAlignment; }

inline constexpr ChunkLimits kChunkLimits = {.bytes = kMaxWorkspaceBytes - backend::kAlignment, .routes = 1 << 20};

// Plans a forward call of `shape.tokens`. `own_bytes(n)` is what the caller keeps in the workspace for n tokens.
template <class OwnBytes>
Chunks plan_forward(backend::LayerShape shape, Device device, const OwnBytes& own_bytes) {
  const auto banks = shape.banks();
  const auto shared = std::count_if(banks.begin(), banks.end(), [](const auto& bank) { return bank.shared; });
  return plan_chunks(shape.tokens, shape.top_k + static_cast<int>(shared), kChunkLimits, [&](int tokens) {
    shape.tokens = tokens;
    return own_bytes(tokens) + backend::experts_on(device).workspace_bytes(shape);
  });
}

void check_launch(const Launch& launch, Device device);

class Workspace {
 public:
  // `launch` has passed check_launch.
  Workspace(const Launch& launch, std::size_t bytes, Device device);

  // The next `bytes` of it, aligned.
  std::byte* take(std::size_t bytes);

  // Call it after the last launch. Memory of its own must outlive the kernels, so then it waits for them.
  void finish() const;

 private:
  backend::Queue queue_;
  Tensor owned_;
  std::byte* next_ = nullptr;
};

}  // namespace moefuse::layer
