#include "layer/operands.hpp"

#include <cstddef>
#include <type_traits>

#include "core/views.hpp"
#include "layer/checks.hpp"
#include "layer/config.hpp"
#include "layer/workspace.hpp"
#include "moefuse/error.hpp"

namespace moefuse::layer {
namespace {

using backend::BankCall;

BankCall describe_placed_bank(const Bank& bank, Device device) {
  BankCall call = describe_bank(bank.experts);
  if (bank.experts.device() != device) {
    refuse("a bank is on {}, but must be on {}", to_string(bank.experts.device()), to_string(device));
  }
  if (bank.shared) {
    if (call.config.experts != 1) refuse("a shared bank has {} experts, but must have one", call.config.experts);
    call.shared = true;
    call.shared_weights = optional_vector<float>("shared_weights", bank.shared_weights, DType::kF32, {"T"}, device);
    return call;
  }
  if (bank.shared_weights.present()) refuse("shared_weights are given for a bank that is not shared");

  const auto& [first_expert, expert_map] = bank.placement;
  check_range("first_expert", first_expert, 0, kMaxCount - kMaxExperts);
  call.first_expert = first_expert;
  call.expert_map = optional_vector<std::int32_t>("expert_map", expert_map, DType::kI32, {"ids"}, device);
  if (expert_map.present()) {
    if (first_expert != 0) refuse("first_expert is {}, but must be 0 when there is an expert_map", first_expert);
    check_range("the size of expert_map", expert_map.shape[0], 1, kMaxCount);
    call.map_size = static_cast<int>(expert_map.shape[0]);
  }
  return call;
}

void check_alike(const ExpertsConfig& first, const ExpertsConfig& other) {
  if (first.hidden != other.hidden) {
    refuse("the banks have hidden sizes {} and {}, but must have the same", first.hidden, other.hidden);
  }
  if (token_type(first.precision()) != token_type(other.precision())) {
    refuse("the banks are in {} and {}, but f16 banks mix with no others", to_string(first.format),
           to_string(other.format));
  }
}

formats::Strided describe_scales(const Input& x, Precision precision, Device device) {
  if (precision != Precision::kFP8 && precision != Precision::kMXFP8) {
    throw TypeError(fmt::format("x has type {}, which needs precision fp8 or mxfp8, but a bank has precision {}",
                                to_string(x.values.dtype), to_string(precision)));
  }
  const DType dtype = precision == Precision::kFP8 ? DType::kF32 : DType::kE8M0;
  TensorView scales = x.scales;
  if (dtype == DType::kE8M0 && scales.dtype == DType::kU8) scales.dtype = dtype;

  const Extents& shape = x.values.shape;
  const int group = activation_group(precision);
  const Axis groups{"groups", (shape[x.values.rank - 1] + group - 1) / group};
  if (x.values.rank == 3) {
    check_tensor("x.scales", scales, {dtype}, {{"E", shape[0]}, {"capacity", shape[1]}, groups}, device);
    return core::strided(scales);
  }
  check_tensor("x.scales", scales, {dtype}, {{"T", shape[0]}, groups}, device);
  return core::strided(scales.batched());
}

template <class Void>
Void* advance(Void* data, std::int64_t elements, DType dtype) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return data == nullptr ? nullptr : static_cast<Byte*>(data) + (elements * size_of(dtype));
}

template <class Void>
backend::BasicRows<Void> skip_rows(backend::BasicRows<Void> operand, std::int64_t rows) {
  operand.data = advance(operand.data, rows * operand.stride, operand.dtype);
  return operand;
}

}  // namespace

BankCall describe_bank(const Experts& experts) {
  return {.config = experts.config(),
          .packed = static_cast<const std::byte*>(experts.packed().data),
          .packed_stride = experts.packed().strides[0]};
}

backend::LayerShape describe_banks(std::span<const Bank> banks, Device device) {
  check_range("the number of banks", std::ssize(banks), 1, kMaxBanks);
  backend::LayerShape shape;
  for (const bool shared : {false, true}) {
    for (const Bank& bank : banks) {
      if (bank.shared != shared) continue;
      check_alike(banks.front().experts.config(), bank.experts.config());
      shape.bank_storage[shape.bank_count++] = describe_placed_bank(bank, device);
    }
  }
  return shape;
}

InputRows describe_input(const Input& x, std::span<const BankCall> banks, Device device, int rank) {
  const ExpertsConfig& config = banks.front().config;
  const bool quantized = x.values.dtype == DType::kE4M3;
  const DType dtype = quantized ? DType::kE4M3 : token_type(config.precision());
  if (rank == 3) {
    check_tensor("x", x.values, {dtype}, {{"E", config.experts}, {"capacity"}, {"H"}}, device);
  } else {
    check_tensor("x", x.values, {dtype}, {{"T"}, {"H"}}, device);
  }
  const std::int64_t cols = x.values.shape[rank - 1];
  const int step = quantized ? 2 * kWidthStep : kWidthStep;
  if (cols < step || cols > config.hidden || cols % step != 0) {
    refuse("x has {} columns, but must have the bank's H = {}, or a smaller multiple of {}", cols, config.hidden, step);
  }

  InputRows input{.cols = static_cast<int>(cols), .values = readable_rows("x", x.values)};
  if (quantized) {
    for (const BankCall& bank : banks) input.scales = describe_scales(x, bank.config.precision(), device);
  } else if (x.scales.present()) {
    refuse("x.scales are given, but x has type {}, and only {} has scales", to_string(dtype), to_string(DType::kE4M3));
  }
  return input;
}

backend::ForwardCall describe_forward(const backend::LayerShape& shape, const Input& x, const MutableView& out,
                                      const ForwardOptions& options, Device device) {
  const InputRows input = describe_input(x, shape.banks(), device);
  backend::ForwardCall call{shape};
  call.tokens = checked_tokens(x.values.shape[0]);
  call.cols = input.cols;
  call.x = input.values;
  call.x_scales = input.scales;

  const Axes axes = {{"T", call.tokens}, {"H", call.cols}};
  check_tensor("out", out, {token_type(shape.banks().front().config.precision()), DType::kF32}, axes, device);
  call.out = writable_rows("out", out);
  if (options.add.present()) {
    check_tensor("add", options.add, kFloatTypes, axes, device);
    call.add = readable_rows("add", options.add);
  }
  check_finite("scale", options.scale);
  call.scale = options.scale;
  check_launch(options.launch, device);
  call.max_sms = options.launch.max_sms;
  return call;
}

OverlapCheck check_overlaps(std::span<const Bank> banks, const Input& x, const MutableView& out,
                            const ForwardOptions& options) {
  const OverlapCheck overlap("out", out, "workspace", options.launch.workspace);
  overlap.reads_in_place("x", x.values);
  overlap.reads_in_place("add", options.add);
  overlap.reads("x.scales", x.scales);
  for (const Bank& bank : banks) {
    overlap.reads("the packed weights", bank.experts.packed());
    overlap.reads("expert_map", bank.placement.expert_map);
    overlap.reads("shared_weights", bank.shared_weights);
  }
  return overlap;
}

formats::Strided skip_rows(formats::Strided operand, std::int64_t rows) {
  operand.data = advance(operand.data, rows * operand.row_stride, operand.dtype);
  return operand;
}

backend::ForwardCall slice_tokens(backend::ForwardCall call, std::int64_t first, int count) {
  call.tokens = count;
  call.x = skip_rows(call.x, first);
  call.x_scales = skip_rows(call.x_scales, first);
  call.ids = skip_rows(call.ids, first);
  call.weights = skip_rows(call.weights, first);
  call.add = skip_rows(call.add, first);
  call.out = skip_rows(call.out, first);
  for (BankCall& bank : call.bank_storage) {
    if (bank.shared_weights != nullptr) bank.shared_weights += first;
  }
  return call;
}

}  // namespace moefuse::layer
