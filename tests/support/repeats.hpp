// Repeats a call, and tells whether it always gave the same bits.
#pragma once

#include <memory>

#include "support/runner.hpp"

namespace moefuse::test {

// A stream of its own on a GPU, and nothing on the CPU.
class OwnStream {
 public:
  explicit OwnStream(Device device);
  [[nodiscard]] Stream get() const { return {handle_.get()}; }

 private:
  std::shared_ptr<void> handle_;
};

// Watches a runner whose `out` is dense. A GPU compares on the runner's stream, so that calls follow each other
// closely and the host never waits.
class Repeats {
 public:
  // Runs the call once, for the bits that later calls must give.
  explicit Repeats(const Runner& runner);

  [[nodiscard]] const Tensor& first_result() const { return first_; }
  // Enqueues the call and the comparison. Each call finds the workspace as the last one left it.
  void launch() const;
  [[nodiscard]] bool all_equal() const;

 private:
  const Runner& runner_;
  Tensor first_;
  Tensor differences_;
};

}  // namespace moefuse::test
