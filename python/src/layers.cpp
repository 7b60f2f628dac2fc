// Packing, and the forward calls.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <tuple>
#include <utility>
#include <vector>

#include "bindings.hpp"
#include "convert.hpp"
#include "moefuse/moe.hpp"

namespace moefuse::python {
namespace {

// What a bank's bytes mean. Each kind of device packs in its own way.
struct Layout {
  ExpertsConfig config;
  Device device;

  [[nodiscard]] Experts over(nb::handle packed) const {
    const MutableView view = view_of(packed, "packed");
    if (view.device.kind != device.kind) {
      throw std::invalid_argument(
          fmt::format("packed is on {}, but these experts were packed for {}; build them again on the new device",
                      to_string(view.device), device.is_cuda() ? "cuda" : "cpu"));
    }
    return {config, view};
  }
};

// ---- Arguments. Each tuple holds the members of the struct that it becomes, in order.

Input input_of(const nb::tuple& x) { return {view_of(x[0], "x"), optional_view_of(x[1], "x_scales")}; }

// The columns are the banks' layouts, packed weights, first experts, expert maps, and whether they are shared.
std::vector<Bank> banks_of(const nb::tuple& columns, const TensorView& shared_weights = {}) {
  const std::size_t count = nb::len(nb::handle(columns[0]));
  std::vector<Bank> banks;
  banks.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const bool shared = as<bool>(columns[4][i], "shared");
    banks.push_back({.experts = nb::cast<const Layout&>(columns[0][i]).over(columns[1][i]),
                     .placement = {.first_expert = as<int>(columns[2][i], "first_expert"),
                                   .expert_map = optional_view_of(columns[3][i], "expert_map")},
                     .shared = shared,
                     .shared_weights = shared ? shared_weights : TensorView{}});
  }
  return banks;
}

Router router_of(const nb::tuple& router) {
  return Router(nb::cast<const RouterConfig&>(router[0]), {.bias = optional_view_of(router[1], "bias"),
                                                           .expert_scale = optional_view_of(router[2], "expert_scale"),
                                                           .hash_table = optional_view_of(router[3], "hash_table")});
}

MoE moe_of(const nb::tuple& projection, const nb::tuple& router, const nb::tuple& banks) {
  return MoE({.projection = {view_of(projection[0], "projection"), optional_view_of(projection[1], "projection_bias")},
              .router = router_of(router),
              .banks = banks_of(banks),
              .shared_gate = optional_view_of(projection[2], "shared_gate")});
}

// A launch on torch's current stream, with the caller's workspace or one from torch's allocator.
struct TorchLaunch {
  Tensor own_workspace;
  Launch launch;

  template <class Bytes>
  TorchLaunch(const nb::tuple& arguments, Device device, const Bytes& workspace_bytes)
      : launch{.workspace = optional_view_of(arguments[0], "workspace"),
               .stream = current_stream(device),
               .max_sms = as<int>(arguments[1], "max_sms")} {
    if (launch.workspace.present()) return;
    own_workspace = scratch(workspace_bytes(), device);
    launch.workspace = own_workspace;
  }
};

ForwardOptions forward_options_of(const nb::tuple& sum, const Launch& launch) {
  return {.scale = as<float>(sum[0], "scale"), .add = optional_view_of(sum[1], "add"), .launch = launch};
}

// ---- Forward calls

void run_banks(const nb::tuple& bank_columns, const nb::tuple& x, const nb::tuple& routes_and_shared, nb::handle out,
               const nb::tuple& sum, const nb::tuple& launch) {
  const auto banks = banks_of(bank_columns, optional_view_of(routes_and_shared[2], "shared_weights"));
  const Input input = input_of(x);
  const Routes routes{view_of(routes_and_shared[0], "ids"), optional_view_of(routes_and_shared[1], "weights")};
  const MutableView result = view_of(out, "out");
  const TorchLaunch torch(launch, input.values.device, [&]() -> std::size_t {
    // Ids of a wrong shape get no workspace, and the library's own error.
    const auto [tokens, top_k] = std::pair(routes.ids.shape[0], routes.ids.shape[1]);
    return routes.ids.rank == 2 && top_k >= 1 && top_k <= kMaxTopK ? workspace_bytes(banks, tokens, top_k) : 0;
  });
  const ForwardOptions options = forward_options_of(sum, torch.launch);
  without_gil([&] { forward(banks, input, routes, result, options); });
}

void run_grouped(const Layout& layout, nb::handle packed, const nb::tuple& x, const nb::tuple& groups, nb::handle out,
                 const nb::tuple& launch) {
  const Experts experts = layout.over(packed);
  const Input input = input_of(x);
  const Groups rows{optional_view_of(groups[0], "starts"), view_of(groups[1], "counts")};
  const MutableView result = view_of(out, "out");
  const Extents& shape = input.values.shape;
  const TorchLaunch torch(launch, experts.device(), [&] {
    return experts.grouped_workspace_bytes(input.values.rank == 3 ? shape[0] * shape[1] : shape[0]);
  });
  without_gil([&] { experts.forward_grouped(input, rows, result, torch.launch); });
}

void run_router(const nb::tuple& router, const nb::tuple& inputs, nb::handle ids, nb::handle weights) {
  const Router chooser = router_of(router);
  const TensorView logits = view_of(inputs[0], "logits");
  const TensorView token_ids = optional_view_of(inputs[1], "token_ids");
  const RouterOutput out{view_of(ids, "ids"), view_of(weights, "weights")};
  const Stream stream = current_stream(logits.device);
  without_gil([&] { chooser.route(logits, out, token_ids, stream); });
}

void run_moe(const nb::tuple& projection, const nb::tuple& router, const nb::tuple& banks, const nb::tuple& inputs,
             nb::handle out, const nb::tuple& sum, const nb::tuple& launch) {
  const MoE moe = moe_of(projection, router, banks);
  const TensorView x = view_of(inputs[0], "x");
  const TensorView token_ids = optional_view_of(inputs[1], "token_ids");
  const MutableView result = view_of(out, "out");
  const TorchLaunch torch(launch, moe.device(), [&] { return moe.workspace_bytes(x.shape[0]); });
  const ForwardOptions options = forward_options_of(sum, torch.launch);
  without_gil([&] { moe.forward(x, result, options, token_ids); });
}

}  // namespace

void bind_layers(nb::module_& module) {
  nb::class_<Layout>(module, "Layout")
      .def(nb::new_([](nb::handle config, std::string_view device) {
        return new Layout{config_of(config), parse_device(device)};
      }))
      .def("packed_bytes", [](const Layout& layout) { return packed_bytes(layout.config, layout.device); })
      .def("check", [](const Layout& layout, nb::handle packed) { std::ignore = layout.over(packed); })
      .def("load",
           [](const Layout& layout, nb::handle packed, const nb::dict& arguments) {
             Experts experts = layout.over(packed);
             const int first = as<int>(arguments["expert"], "expert");
             const ExpertWeights weights = expert_weights_of(arguments);
             const Stream stream = current_stream(experts.device());
             without_gil([&] { experts.load(first, weights, stream); });
           })
      .def("grouped_workspace_bytes", [](const Layout& layout, nb::handle packed, nb::handle rows) {
        return layout.over(packed).grouped_workspace_bytes(as<std::int64_t>(rows, "rows"));
      });
  nb::class_<RouterConfig>(module, "RouterConfig").def(nb::new_([](nb::handle config) {
    return new RouterConfig(router_config_of(config));
  }));

  // A configuration's fields as the library reads them, with its defaults filled in.
  module.def("experts_fields", [](nb::handle config) { return fields_of(config_of(config)); });
  module.def("router_fields", [](nb::handle config) { return fields_of(router_config_of(config)); });
  module.def("why_unsupported", [](nb::handle config) { return why_unsupported(config_of(config)); });
  module.def("shape_fields", [](const nb::dict& weights, nb::handle options) {
    return shape_fields_of(ExpertsConfig::of(expert_weights_of(weights), options_of(options)));
  });
  module.def("check_router", [](const nb::tuple& router) { router_of(router); });
  module.def("banks_workspace_bytes", [](const nb::tuple& banks, nb::handle tokens, nb::handle top_k) {
    return workspace_bytes(banks_of(banks), as<std::int64_t>(tokens, "tokens"), as<int>(top_k, "top_k"));
  });
  module.def("moe_workspace_bytes",
             [](const nb::tuple& projection, const nb::tuple& router, const nb::tuple& banks, nb::handle tokens) {
               return moe_of(projection, router, banks).workspace_bytes(as<std::int64_t>(tokens, "tokens"));
             });
  module.def("run_banks", run_banks);
  module.def("run_grouped", run_grouped);
  module.def("run_router", run_router);
  module.def("run_moe", run_moe);
}

}  // namespace moefuse::python
