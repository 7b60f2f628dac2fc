// Quantized weights, and layers from checkpoints.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "bindings.hpp"
#include "convert.hpp"
#include "moefuse/checkpoint.hpp"

namespace moefuse::python {
namespace {

using namespace nb::literals;

Shard shard_of(nb::handle shard, std::string_view name) {
  const auto [rank, size] = integers<2>(shard, name);
  return {.rank = rank, .size = size};
}

LoadOptions load_options_of(const nb::dict& arguments) {
  return {.device = parse_device(as<std::string_view>(arguments["device"], "device")),
          .precision = precision_of(arguments["precision"]),
          .batch_invariant = as<bool>(arguments["batch_invariant"], "batch_invariant"),
          .expert_parallel = shard_of(arguments["expert_parallel"], "expert_parallel"),
          .tensor_parallel = shard_of(arguments["tensor_parallel"], "tensor_parallel")};
}

nb::list list_banks(std::span<const Bank> banks, const TorchAllocator& allocator) {
  nb::list all;
  for (const Bank& bank : banks) {
    nb::dict fields;
    fields["config"] = fields_of(bank.experts.config());
    fields["packed"] = allocator.tensor_of(bank.experts.packed());
    fields["first_expert"] = bank.placement.first_expert;
    fields["expert_map"] = allocator.tensor_of(bank.placement.expert_map);
    fields["shared"] = bank.shared;
    all.append(fields);
  }
  return all;
}

nb::list load_routed(const Checkpoint& checkpoint, int layer, const nb::dict& arguments) {
  TorchAllocator allocator(TorchAllocator::kAnyStream);
  const LoadOptions options = load_options_of(arguments);
  return list_banks(without_gil([&] { return checkpoint.load_routed(layer, options, std::ref(allocator)); }).banks,
                    allocator);
}

nb::dict load_layer(const Checkpoint& checkpoint, int layer, const nb::dict& arguments) {
  TorchAllocator allocator(TorchAllocator::kAnyStream);
  const LoadOptions options = load_options_of(arguments);
  const MoE moe = without_gil([&] { return checkpoint.load(layer, options, std::ref(allocator)); });
  const MoEParts& parts = moe.parts();
  nb::dict router = fields_of(parts.router.config());
  router["bias"] = allocator.tensor_of(parts.router.tables().bias);
  router["expert_scale"] = allocator.tensor_of(parts.router.tables().expert_scale);
  router["hash_table"] = allocator.tensor_of(parts.router.tables().hash_table);
  nb::dict fields;
  fields["banks"] = list_banks(parts.banks, allocator);
  fields["router"] = router;
  fields["projection"] = allocator.tensor_of(parts.projection.weight);
  fields["projection_bias"] = allocator.tensor_of(parts.projection.bias);
  fields["shared_gate"] = allocator.tensor_of(parts.shared_gate);
  return fields;
}

nb::tuple quantize_in_torch(nb::handle weights, nb::handle format_name, nb::handle block) {
  const TensorView view = view_of(weights, "weights");
  const Format format = parse_format(as<std::string_view>(format_name, "format"));
  TorchAllocator allocator(TorchAllocator::kCurrentStream);
  const QuantizeOptions options{
      .block = block_of(block), .stream = current_stream(view.device), .allocate = std::ref(allocator)};
  const QuantizedTensor result = without_gil([&] { return quantize(view, format, options); });
  return nb::make_tuple(allocator.tensor_of(result.data), allocator.tensor_of(result.scales),
                        allocator.tensor_of(result.global_scale));
}

nb::object dequantize_in_torch(const Quantized& view) {
  nb::object out = new_tensor(DType::kF32, std::array{view.experts(), view.rows(), view.cols()}, view.data.device);
  const MutableView result = view_of(out, "out");
  const Stream stream = current_stream(result.device);
  without_gil([&] { dequantize(view, result, stream); });
  return out;
}

nb::list dequantized_linears(const Checkpoint& checkpoint) {
  nb::list linears;
  for (const QuantizedLinear& linear : checkpoint.quantized_linears()) {
    const nb::object weight = dequantize_in_torch(linear.weights).attr("squeeze")(0).attr("bfloat16")();
    linears.append(nb::make_tuple(linear.module, linear.tensors, weight));
  }
  return linears;
}

GateUpOrder parse_order(std::string_view name) {
  if (name == "gate_first") return GateUpOrder::kGateFirst;
  if (name == "up_first") return GateUpOrder::kUpFirst;
  if (name == "interleaved") return GateUpOrder::kInterleaved;
  throw std::invalid_argument(fmt::format("order is \"{}\"; it must be gate_first, up_first or interleaved", name));
}

}  // namespace

void bind_weights(nb::module_& module) {
  module.def("quantize", quantize_in_torch, "weights"_a.none(), "format"_a.none(), "block"_a.none());
  module.def(
      "dequantize", [](nb::handle weights) { return dequantize_in_torch(quantized_of(weights, "weights")); },
      "weights"_a.none());
  module.def("weights_shape", [](nb::handle weights) {
    const Quantized view = quantized_of(weights, "weights");
    return nb::make_tuple(view.experts(), view.rows(), view.cols());
  });
  module.def("slice_weights", [](nb::handle weights, int axis, std::int64_t first, std::int64_t count) {
    const Quantized whole = quantized_of(weights, "weights");
    if (axis == 0) return fields_of(whole.slice_experts(first, count), weights);
    return fields_of(axis == 1 ? whole.slice_rows(first, count) : whole.slice_cols(first, count), weights);
  });
  module.def("split_weights", [](nb::handle fused, std::string_view order) {
    const auto [gate, up] = split_gate_up(quantized_of(fused, "fused"), parse_order(order));
    return nb::make_tuple(fields_of(gate, fused), fields_of(up, fused));
  });
  module.def("split_bias", [](nb::handle fused, std::string_view order) {
    const auto [gate, up] = split_gate_up(TensorView(view_of(fused, "fused")), parse_order(order));
    return nb::make_tuple(alias(fused, gate), alias(fused, up));
  });
}

void bind_checkpoints(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const std::filesystem::path&>())
      .def("all_files", [](const Checkpoint& checkpoint) { return checkpoint.files(); })
      .def("dequantized_linears", dequantized_linears)
      .def(
          "files",
          [](const Checkpoint& checkpoint, nb::handle layer, nb::handle expert_parallel) {
            return checkpoint.files(as<int>(layer, "layer"), shard_of(expert_parallel, "expert_parallel"));
          },
          "layer"_a.none(), "expert_parallel"_a.none())
      .def("load", load_layer)
      .def("load_routed", load_routed);
}

}  // namespace moefuse::python
