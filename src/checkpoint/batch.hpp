// Stacks small experts, which checkpoints keep apart, so that one call can pack many.
// Each call to a GPU allocates and waits several times, and that would outweigh moving a few megabytes.
#pragma once

#include <span>

#include "moefuse/experts.hpp"

namespace moefuse::checkpoint {

class Batcher {
 public:
  // As many of the leading experts as are alike and fit the buffer, and at least one. Valid until the next call.
  ExpertWeights next(std::span<const ExpertWeights> experts);

 private:
  Tensor buffer_;
};

}  // namespace moefuse::checkpoint
