// Runs a Problem on a device, and checks what comes back.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <vector>

#include "support/arena.hpp"
#include "support/problem.hpp"

namespace moefuse::test {

struct RunOptions {
  int max_sms = 0;
  bool lend_workspace = true;     // a poisoned one; otherwise the call allocates its own
  std::vector<int> more_budgets;  // a GPU then runs the call at these too, since its choice of tiles follows them
};

// The problem's tensors on a device, with their strides, offsets and padding, and its banks packed there.
// The problem must outlive it.
class Runner {
 public:
  Runner(const Problem& problem, Device device, const RunOptions& run_options = {});

  // The device's copy of any view of the problem's memory.
  MutableView mirror(const TensorView& host);
  ExpertWeights mirror(const ExpertWeights& host);

  // Narrows the call to some of the problem's tokens.
  void select_tokens(std::int64_t first, std::int64_t count);

  // Enqueues the call, and does nothing else.
  void launch() const;
  // Waits, and fetches `out`.
  [[nodiscard]] Tensor result() const;
  // Poisons the workspace and an `out` that is no input, then launches and waits.
  [[nodiscard]] Tensor run() const;

  // Whether the inputs, and the padding around `out`, are as they were.
  [[nodiscard]] ::testing::AssertionResult left_the_rest_alone() const;

  Arena arena;
  std::vector<Bank> banks;
  Input x;
  Routes routes;
  MutableView out;
  ForwardOptions options;

 private:
  [[nodiscard]] const Tensor& owner_of(const TensorView& host) const;
  Quantized mirror(const Quantized& host);
  Experts pack(const reference::Bank& bank);

  const Problem& problem_;
  std::map<const void*, MutableView> mirrors_;  // by the start of a host tensor
};

// Fails with one line for the case, and one that says which rows and columns are off and whose they are.
// `actual` has every token, and `expected` those of `sample`.
::testing::AssertionResult agrees(const Problem& problem, const TensorView& actual, const reference::Expected& expected,
                                  const reference::Sample& sample = {});

// Runs the problem once, and holds it to the numerical contract.
::testing::AssertionResult meets_contract(const Problem& problem, Device device, const RunOptions& options = {});
::testing::AssertionResult meets_contract(const Case& c, Device device, const RunOptions& options = {});
::testing::AssertionResult matches(const Problem& problem, const reference::Expected& expected, Device device,
                                   const RunOptions& options = {});

}  // namespace moefuse::test
