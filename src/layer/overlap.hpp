// Tells whether tensors share memory.
#pragma once

#include <cstdint>
#include <string_view>

#include "moefuse/tensor.hpp"

namespace moefuse::layer {

// The bytes that a tensor may touch: equal runs, evenly spaced. This is exact for rows that are contiguous, so two
// column slices of one buffer are told apart. Gaps inside a run count as touched.
class Footprint {
 public:
  explicit Footprint(const TensorView& view);

  [[nodiscard]] bool overlaps(const Footprint& other) const;

 private:
  [[nodiscard]] std::int64_t end() const { return first_ + ((runs_ - 1) * spacing_) + run_bytes_; }
  [[nodiscard]] bool touches(std::int64_t first, std::int64_t bytes) const;

  std::int64_t first_ = 0;
  std::int64_t run_bytes_ = 0;
  std::int64_t spacing_ = 1;
  std::int64_t runs_ = 0;
};

// Keeps what a call writes apart from itself and from what the call reads.
class OverlapCheck {
 public:
  OverlapCheck(std::string_view out_name, const TensorView& out, std::string_view scratch_name = {},
               const TensorView& scratch = {});

  void reads(std::string_view name, const TensorView& input) const;
  // An input whose every row is read before that row of the output is written, so the two may be one tensor.
  void reads_in_place(std::string_view name, const TensorView& input) const;

 private:
  std::string_view out_name_;
  std::string_view scratch_name_;
  TensorView out_view_;
  Footprint out_;
  Footprint scratch_;
};

}  // namespace moefuse::layer
