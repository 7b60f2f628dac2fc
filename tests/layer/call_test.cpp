// What the entries into a bank accept and refuse.
#include <limits>

#include "layer/small_layer.hpp"
#include "moefuse/error.hpp"
#include "support/device_test.hpp"

namespace moefuse::test::layer {
namespace {

MOEFUSE_DEVICE_SUITE(LayerCall);

TEST_P(LayerCall, RefusesWrongTypes) {
  const SmallLayer layer(device());
  layer.expect_refusal("x has type F16, but must be BF16", [](Call& c) { c.x.values.dtype = DType::kF16; });
  layer.expect_refusal("out has type F16, but must be BF16 or F32", [](Call& c) { c.out.dtype = DType::kF16; });
  layer.expect_refusal("ids has type F32, but must be I32 or I64", [](Call& c) { c.routes.ids.dtype = DType::kF32; });
  layer.expect_refusal("weights has type I32", [](Call& c) { c.routes.weights.dtype = DType::kI32; });
  layer.expect_refusal("add has type U8", [](Call& c) { c.options.add = retyped(c.x.values, DType::kU8); });
  layer.expect_refusal("workspace has type F32", [](Call& c) { c.options.launch.workspace.dtype = DType::kF32; });
  layer.expect_refusal("ids, packed with their weights, has type I64",
                       [](Call& c) { c.routes = {.ids = retyped(c.routes.ids, DType::kI64)}; });
  layer.expect_refusal("needs precision fp8 or mxfp8", [](Call& c) { c.x.values.dtype = DType::kE4M3; });

  Call call = layer.call;
  call.out.dtype = DType::kI32;
  EXPECT_THROW(layer.run(call), TypeError);
}

TEST_P(LayerCall, RefusesWrongShapes) {
  const SmallLayer layer(device());
  layer.expect_refusal("x is missing", [](Call& c) { c.x.values = {}; });
  layer.expect_refusal("ids is missing", [](Call& c) { c.routes.ids = {}; });
  layer.expect_refusal("x has shape [1, 5, 128], but must be [T, H]",
                       [](Call& c) { c.x.values = c.x.values.batched(); });
  layer.expect_refusal("x has 320 columns, but must have the bank's H = 128, or a smaller multiple of 8",
                       [](Call& c) { c.x.values = reshaped(c.x.values, {2, 320}); });
  layer.expect_refusal("x has 100 columns", [](Call& c) { c.x.values = c.x.values.slice(1, 0, 100); });
  layer.expect_refusal("out has shape [4, 128], but must be [T = 5, H = 128]", [](Call& c) { c.out.shape[0] = 4; });
  layer.expect_refusal("add has shape [5, 64]", [](Call& c) { c.options.add = c.x.values.slice(1, 0, 64); });
  layer.expect_refusal("ids has shape [4, 2], but must be [T = 5, k]", [](Call& c) { c.routes.ids.shape[0] = 4; });
  layer.expect_refusal("weights has shape [5, 1], but must be [T = 5, k = 2]",
                       [](Call& c) { c.routes.weights.shape[1] = 1; });
  layer.expect_refusal("top_k is 33, but must be from 1 to 32", [](Call& c) { c.routes.ids.shape[1] = 33; });
  layer.expect_refusal("top_k is 0", [](Call& c) { c.routes.ids.shape[1] = 0; });
  layer.expect_refusal("T * k is 1073741824 * 2, but must be below 2^31",
                       [](Call& c) { c.x.values.shape[0] = c.out.shape[0] = c.routes.ids.shape[0] = 1 << 30; });
  layer.expect_refusal("null pointer", [](Call& c) { c.out.data = nullptr; });
}

TEST_P(LayerCall, RefusesTensorsOnAnotherDevice) {
  const SmallLayer layer(device());
  const std::string where =
      fmt::format(" is on {}, but must be on {}", to_string(elsewhere(layer.call.out).device), to_string(device()));
  layer.expect_refusal("x" + where, [](Call& c) { c.x.values = elsewhere(c.x.values); });
  layer.expect_refusal("ids" + where, [](Call& c) { c.routes.ids = elsewhere(c.routes.ids); });
  layer.expect_refusal("weights" + where, [](Call& c) { c.routes.weights = elsewhere(c.routes.weights); });
  layer.expect_refusal("out" + where, [](Call& c) { c.out = elsewhere(c.out); });
  layer.expect_refusal("add" + where, [](Call& c) { c.options.add = elsewhere(c.x.values); });
  layer.expect_refusal("workspace" + where,
                       [](Call& c) { c.options.launch.workspace.device = elsewhere(c.out).device; });
  layer.expect_refusal("expert_map" + where,
                       [](Call& c) { c.placement.expert_map = elsewhere(reshaped(c.routes.ids, {4})); });
}

TEST_P(LayerCall, RefusesRowsThatCannotBeMovedInBulk) {
  const SmallLayer layer(device());
  layer.expect_refusal("each row must start at a multiple of 16 bytes",
                       [](Call& c) { c.x.values = shifted(c.x.values, 8); });
  layer.expect_refusal("with rows 264 bytes apart", [](Call& c) { c.out.strides[0] = 132; });
  layer.expect_refusal("x has a column stride of 2", [](Call& c) { c.x.values.strides[1] = 2; });
  layer.expect_refusal("in rising order", [](Call& c) { c.x.values.strides[0] = -128; });
  layer.expect_refusal("its rows must not overlap", [](Call& c) { c.out.strides[0] = 64; });
  layer.expect_refusal("start at a multiple of 4 bytes", [](Call& c) { c.routes.ids = shifted(c.routes.ids, 2); });
}

TEST_P(LayerCall, RefusesBadOptions) {
  SmallLayer layer(device());
  const MutableView map = layer.pool.ints({0, 1, 2, 3});
  layer.expect_refusal("scale is inf", [](Call& c) { c.options.scale = std::numeric_limits<float>::infinity(); });
  layer.expect_refusal("max_sms is -1", [](Call& c) { c.options.launch.max_sms = -1; });
  layer.expect_refusal("first_expert is -4", [](Call& c) { c.placement.first_expert = -4; });
  layer.expect_refusal("must be 0 when there is an expert_map", [&](Call& c) { c.placement = {1, map}; });
  layer.expect_refusal("the size of expert_map is 0", [&](Call& c) { c.placement.expert_map = map.slice(0, 0, 0); });
  layer.expect_refusal("expert_map has strides [2], but must be contiguous",
                       [&](Call& c) { c.placement.expert_map = map.slice(0, 0, 2, 2); });
}

TEST_P(LayerCall, RefusesScalesThatDoNotSuitTheInput) {
  SmallLayer layer(device(), Format::kFP8);
  const TensorView values = retyped(layer.call.x.values, DType::kE4M3);
  const TensorView scales = layer.pool.normal(DType::kF32, {5, 4});
  layer.expect_refusal("x.scales is missing", [&](Call& c) { c.x = {values}; });
  layer.expect_refusal("x.scales has shape [5, 4], but must be [T = 5, groups = 1]",
                       [&](Call& c) { c.x = {values, scales}; });
  layer.expect_refusal("x.scales has type E8M0, but must be F32",
                       [&](Call& c) { c.x = {values, retyped(scales, DType::kE8M0)}; });
  layer.expect_refusal("x.scales are given, but x has type BF16", [&](Call& c) { c.x.scales = scales; });
  layer.expect_refusal("multiple of 16", [&](Call& c) { c.x = {values.slice(1, 0, 120), scales}; });
}

TEST_P(LayerCall, RefusesOverlaps) {
  SmallLayer layer(device());
  const MutableView rows = layer.pool.normal(DType::kBF16, {6, 128});
  const MutableView workspace = layer.call.options.launch.workspace;
  const auto inside = [](const MutableView& memory, const TensorView& like) {
    return reshaped(retyped(memory, like.dtype), {like.shape[0], like.shape[1]});
  };
  layer.expect_refusal("out partly overlaps x, but must be exactly x or apart from it", [&](Call& c) {
    c.x.values = rows.slice(0, 0, 5);
    c.out = rows.slice(0, 1, 5);
  });
  layer.expect_refusal("out partly overlaps add", [](Call& c) { c.options.add = retyped(c.out, DType::kF16); });
  layer.expect_refusal("out overlaps ids", [&](Call& c) { c.routes.ids = inside(c.out, c.routes.ids); });
  layer.expect_refusal("out overlaps weights", [&](Call& c) { c.routes.weights = inside(c.out, c.routes.weights); });
  layer.expect_refusal("out overlaps the packed weights",
                       [&](Call& c) { c.out = inside(layer.experts.packed(), c.out); });
  layer.expect_refusal("workspace overlaps out", [&](Call& c) { c.out = inside(workspace, c.out); });
  layer.expect_refusal("workspace overlaps x", [&](Call& c) { c.x.values = inside(workspace, c.x.values); });
  layer.expect_refusal("workspace overlaps expert_map",
                       [&](Call& c) { c.placement.expert_map = reshaped(retyped(workspace, DType::kI32), {4}); });
}

TEST_P(LayerCall, WritesOverItsInputOrBesideIt) {
  SmallLayer layer(device());
  const MutableView buffer = layer.pool.normal(DType::kBF16, {5, 3 * 128});
  Call call = layer.call;
  call.x.values = buffer.slice(1, 0, 128);
  call.options.add = buffer.slice(1, 256, 128);
  for (const int column : {128, 0, 256}) {
    call.out = buffer.slice(1, column, 128);
    EXPECT_TRUE(layer.works(call)) << column;
  }
}

TEST_P(LayerCall, IgnoresTheStrideOfALoneRow) {
  const SmallLayer layer(device());
  Call call = layer.call;
  call.x.values.shape[0] = call.out.shape[0] = call.routes.ids.shape[0] = call.routes.weights.shape[0] = 1;
  call.x.values.strides[0] = call.out.strides[0] = 1;
  EXPECT_TRUE(layer.works(call));
}

TEST_P(LayerCall, TakesNoTokensWithNullPointers) {
  const SmallLayer layer(device());
  const auto none = [&](DType dtype, int cols) { return MutableView::dense(nullptr, dtype, {0, cols}, device()); };
  layer.run({.x = {none(DType::kBF16, 128)},
             .routes = {none(DType::kI32, 2), none(DType::kF32, 2)},
             .out = none(DType::kBF16, 128)});
  EXPECT_EQ(layer.experts.workspace_bytes(0, 2), 0);
  EXPECT_EQ(round_activations(none(DType::kBF16, 128), {}).view().elements(), 0);
  EXPECT_TRUE(layer.works(layer.call));
}

TEST_P(LayerCall, RefusesBanksThatDoNotBelongTogether) {
  SmallLayer layer(device());
  Pool& pool = layer.pool;
  const auto refuses = [&](std::string_view message, const std::vector<Bank>& banks) {
    expect_refusal(message, [&] { forward(banks, layer.call.x, layer.call.routes, layer.call.out); });
  };
  const Bank routed{.experts = layer.experts};
  const Experts one(layer.weights.slice_experts(0, 1));
  refuses("the number of banks is 0, but must be from 1 to 4", {});
  refuses("the number of banks is 5", std::vector<Bank>(5, routed));
  refuses("hidden sizes 128 and 64", {routed, {.experts = Experts(pool.experts(Format::kBF16, 1, 64, 128))}});
  refuses("f16 banks mix with no others", {routed, {.experts = Experts(pool.experts(Format::kF16, 1, 128, 128))}});
  refuses("a shared bank has 4 experts", {{.experts = layer.experts, .shared = true}});
  refuses("a bank that is not shared", {{.experts = one, .shared_weights = pool.normal(DType::kF32, {5})}});
  refuses("shared_weights has shape [4], but must be [T = 5]",
          {routed, {.experts = one, .shared = true, .shared_weights = pool.normal(DType::kF32, {4})}});
  if (device().is_cuda()) {
    refuses("a bank is on cpu", {routed, {.experts = Experts(one.config(), Device::cpu())}});
  }
  EXPECT_TRUE(layer.works(layer.call));
}

TEST_P(LayerCall, ChecksGroupedRows) {
  SmallLayer layer(device());
  Pool& pool = layer.pool;
  const MutableView x = pool.normal(DType::kBF16, {4, 2, 128});
  const MutableView out = pool.empty(DType::kBF16, {4, 2, 128});
  const MutableView counts = pool.ints({2, 2, 2, 2});
  const Groups ranges{.starts = pool.ints({0, 2, 4, 6}), .counts = counts};
  const auto flat = [](const MutableView& view) { return reshaped(view, {8, 128}); };
  const auto refuses = [&](std::string_view message, const TensorView& rows, const Groups& groups,
                           const MutableView& to, const Launch& launch = {}) {
    expect_refusal(message, [&] { layer.experts.forward_grouped({rows}, groups, to, launch); });
  };
  refuses("starts is missing", flat(x), {.counts = counts}, flat(out));
  refuses("starts are given, but x is [E, capacity, H]", x, ranges, out);
  refuses("counts has shape [3], but must be [E = 4]", x, {.counts = counts.slice(0, 0, 3)}, out);
  refuses("x has shape [2, 2, 128], but must be [E = 4, capacity, H]", x.slice(0, 0, 2), {.counts = counts}, out);
  refuses("out has shape [8, 128], but must be [E = 4, capacity = 2, H = 128]", x, {.counts = counts}, flat(out));
  refuses("out has type F32, but must be BF16", flat(x), ranges, retyped(flat(out), DType::kF32));
  refuses("evenly spaced", pool.empty(DType::kBF16, {4, 3, 128}).slice(1, 0, 2), {.counts = counts}, out);
  refuses("out overlaps counts", x, {.counts = reshaped(retyped(out, DType::kI32), {4})}, out);
  refuses("workspace has 8 bytes", x, {.counts = counts}, out, {.workspace = pool.dirty_bytes(8)});
  expect_refusal("the number of grouped rows is -1", [&] { std::ignore = layer.experts.grouped_workspace_bytes(-1); });

  const reference::Bank bank{.weights = layer.weights};
  const Routes routes{reshaped(pool.ints({0, 0, 1, 1, 2, 2, 3, 3}), {8, 1}),
                      reshaped(pool.floats(std::vector<float>(8, 1)), {8, 1})};
  const reference::Expected expected = reference::forward({&bank, 1}, {flat(x)}, routes);
  layer.experts.forward_grouped({flat(x)}, ranges, flat(out));
  EXPECT_TRUE(agrees(flat(out), expected));
  layer.experts.forward_grouped({x}, {.counts = counts}, x,
                                {.workspace = pool.dirty_bytes(layer.experts.grouped_workspace_bytes(8))});
  EXPECT_TRUE(agrees(flat(x), expected));
}

TEST_P(LayerCall, RefusesActivationsThatCannotBeRounded) {
  Pool pool(device());
  const MutableView x = pool.normal(DType::kBF16, {2, 48});
  expect_refusal("K is 48, but must be a multiple of 32 for precision mxfp8",
                 [&] { round_activations(x, {.precision = Precision::kMXFP8}); });
  expect_refusal("x has type BF16, but must be F16", [&] { round_activations(x, {.precision = Precision::kF16}); });
  EXPECT_TRUE(bytes_of(round_activations(x, {})) == bytes_of(convert(x, DType::kF32)));
}

}  // namespace
}  // namespace moefuse::test::layer
