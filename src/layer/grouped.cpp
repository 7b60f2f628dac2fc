// Runs a bank on rows that are already sorted by expert.
#include "backend/backend.hpp"
#include "layer/checks.hpp"
#include "layer/config.hpp"
#include "layer/operands.hpp"
#include "layer/workspace.hpp"
#include "moefuse/experts.hpp"

namespace moefuse {
namespace {

int checked_rows(std::int64_t rows) {
  layer::check_range("the number of grouped rows", rows, 0, layer::kMaxCount);
  return static_cast<int>(rows);
}

std::size_t backend_bytes(const Experts& experts, int rows) {
  return rows == 0 ? 0 : backend::experts_on(experts.device()).grouped_workspace_bytes(experts.config(), rows);
}

backend::GroupedCall describe_grouped(const Experts& experts, const Input& x, const Groups& groups,
                                      const MutableView& out) {
  const Device device = experts.device();
  const bool by_capacity = x.values.rank == 3;
  backend::GroupedCall call{.bank = layer::describe_bank(experts)};
  const layer::InputRows input = layer::describe_input(x, {&call.bank, 1}, device, by_capacity ? 3 : 2);
  call.cols = input.cols;
  call.x = input.values;
  call.x_scales = input.scales;

  const layer::Axis each_expert{"E", experts.config().experts};
  const layer::Axis cols{"H", call.cols};
  const DType dtype = layer::token_type(experts.config().precision());
  if (by_capacity) {
    if (groups.starts.present()) layer::refuse("starts are given, but x is [E, capacity, H], which implies them");
    call.capacity = checked_rows(x.values.shape[1]);
    call.rows = checked_rows(each_expert.size * call.capacity);
    layer::check_tensor("out", out, {dtype}, {each_expert, {"capacity", call.capacity}, cols}, device);
  } else {
    layer::check_dense("starts", groups.starts, {DType::kI32}, {each_expert}, device);
    call.starts = static_cast<const std::int32_t*>(groups.starts.data);
    call.rows = checked_rows(x.values.shape[0]);
    layer::check_tensor("out", out, {dtype}, {{"R", call.rows}, cols}, device);
  }
  layer::check_dense("counts", groups.counts, {DType::kI32}, {each_expert}, device);
  call.counts = static_cast<const std::int32_t*>(groups.counts.data);
  call.out = layer::writable_rows("out", out);
  return call;
}

}  // namespace

std::size_t Experts::grouped_workspace_bytes(std::int64_t rows) const {
  return layer::with_room_to_align(backend_bytes(*this, checked_rows(rows)));
}

void Experts::forward_grouped(const Input& x, const Groups& groups, const MutableView& out,
                              const Launch& launch) const {
  backend::GroupedCall call = describe_grouped(*this, x, groups, out);
  layer::check_launch(launch, device());
  const Bank bank{.experts = *this};
  const layer::OverlapCheck overlap = layer::check_overlaps({&bank, 1}, x, out, {.launch = launch});
  overlap.reads("starts", groups.starts);
  overlap.reads("counts", groups.counts);
  if (call.rows == 0) return;

  const std::size_t bytes = backend_bytes(*this, call.rows);
  layer::Workspace workspace(launch, bytes, device());
  call.workspace = workspace.take(bytes);
  call.max_sms = launch.max_sms;
  backend::experts_on(device()).forward_grouped(call, {device(), launch.stream});
  workspace.finish();
}

}  // namespace moefuse
