#include "layer/overlap.hpp"

#include <algorithm>
#include <cstdlib>

#include "layer/checks.hpp"

namespace moefuse::layer {
namespace {

bool same_tensor(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis] || (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis])) return false;
  }
  return true;
}

void keep_apart(std::string_view written_name, const Footprint& written, std::string_view name,
                const Footprint& other) {
  if (written.overlaps(other)) refuse("{} overlaps {}, but must have memory of its own", written_name, name);
}

}  // namespace

Footprint::Footprint(const TensorView& view) {
  if (view.data == nullptr || view.elements() == 0) return;
  const std::int64_t element = size_of(view.dtype);
  first_ = reinterpret_cast<std::intptr_t>(view.data);
  run_bytes_ = element;
  runs_ = 1;
  for (int axis = 0; axis < view.rank; ++axis) {
    const std::int64_t steps = view.shape[axis] - 1;
    const std::int64_t stride = view.strides[axis] * element;
    first_ += std::min<std::int64_t>(steps * stride, 0);
    run_bytes_ += steps * std::abs(stride);
    if (steps > 0 && std::abs(stride) > spacing_) {
      spacing_ = std::abs(stride);
      runs_ = steps + 1;
    }
  }
  run_bytes_ -= (runs_ - 1) * spacing_;  // the widest axis counts the runs, and the others lie inside one
}

bool Footprint::touches(std::int64_t first, std::int64_t bytes) const {
  const std::int64_t gap = first - (first_ + run_bytes_);
  const std::int64_t next_run = gap < 0 ? 0 : (gap / spacing_) + 1;  // the first to end after `first`
  return next_run < runs_ && first_ + (next_run * spacing_) < first + bytes;
}

bool Footprint::overlaps(const Footprint& other) const {
  if (runs_ == 0 || other.runs_ == 0 || end() <= other.first_ || other.end() <= first_) return false;
  if (spacing_ == other.spacing_) {
    // Only the distance between two runs matters, so the other's first run can stand for all of them.
    Footprint shifted = *this;
    shifted.first_ -= (other.runs_ - 1) * spacing_;
    shifted.runs_ += other.runs_ - 1;
    return shifted.touches(other.first_, other.run_bytes_);
  }
  const auto& [few, many] = runs_ < other.runs_ ? std::pair(*this, other) : std::pair(other, *this);
  for (std::int64_t run = 0; run < few.runs_; ++run) {
    if (many.touches(few.first_ + (run * few.spacing_), few.run_bytes_)) return true;
  }
  return false;
}

OverlapCheck::OverlapCheck(std::string_view out_name, const TensorView& out, std::string_view scratch_name,
                           const TensorView& scratch)
    : out_name_(out_name), scratch_name_(scratch_name), out_view_(out), out_(out), scratch_(scratch) {
  keep_apart(scratch_name_, scratch_, out_name_, out_);
}

void OverlapCheck::reads(std::string_view name, const TensorView& input) const {
  const Footprint footprint(input);
  keep_apart(out_name_, out_, name, footprint);
  keep_apart(scratch_name_, scratch_, name, footprint);
}

void OverlapCheck::reads_in_place(std::string_view name, const TensorView& input) const {
  const Footprint footprint(input);
  if (!same_tensor(input, out_view_) && out_.overlaps(footprint)) {
    refuse("{0} partly overlaps {1}, but must be exactly {1} or apart from it", out_name_, name);
  }
  keep_apart(scratch_name_, scratch_, name, footprint);
}

}  // namespace moefuse::layer
