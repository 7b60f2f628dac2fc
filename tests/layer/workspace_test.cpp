// Workspace sizes, chunks of tokens, and the test for overlapping memory.
#include <bitset>
#include <random>

#include "layer/chunks.hpp"
#include "layer/overlap.hpp"
#include "layer/small_layer.hpp"
#include "support/device_test.hpp"

namespace moefuse::test::layer {
namespace {

using moefuse::layer::Chunks;

TEST(Chunking, CoversEveryTokenOnceWithinBothLimits) {
  const auto bytes_for = [](int tokens) { return std::size_t{100} + (std::size_t{64} * ((tokens + 7) / 8)); };
  for (const int routes : {1, 3, 30}) {
    std::size_t previous = 0;
    for (int tokens = 0; tokens < 500; ++tokens) {
      const Chunks chunks = moefuse::layer::plan_chunks(tokens, routes, {.bytes = 1000, .routes = 300}, bytes_for);
      int covered = 0;
      int calls = 0;
      moefuse::layer::for_each_chunk(tokens, chunks, [&](std::int64_t first, int count) {
        ASSERT_TRUE(first == covered && count > 0 && count * routes <= 300 && bytes_for(count) <= chunks.bytes);
        covered += count;
        ++calls;
      });
      const int longest = std::min(112, 300 / routes);
      ASSERT_EQ(covered, tokens);
      ASSERT_EQ(calls, (tokens + longest - 1) / longest);
      ASSERT_TRUE(previous <= chunks.bytes && chunks.bytes <= 1000) << tokens;
      previous = chunks.bytes;
    }
  }
}

TEST(Overlap, IsExactForContiguousRows) {
  std::array<std::uint8_t, 256> memory{};
  std::minstd_rand random(1);
  const auto draw = [&](std::bitset<256>& touched) {
    const auto below = [&](int limit) { return static_cast<std::int64_t>(random() % limit); };
    const std::int64_t first = 100 + below(40);
    TensorView view = TensorView::dense(&memory[first], DType::kU8, {below(6), 1 + below(8)});
    view.strides[0] = 4 * (below(9) - 4);
    for (int i = 0; i < view.elements(); ++i) {
      touched.set(first + (i / view.shape[1] * view.strides[0]) + (i % view.shape[1]));
    }
    return moefuse::layer::Footprint(view);
  };
  for (int trial = 0; trial < 20000; ++trial) {
    std::bitset<256> a;
    std::bitset<256> b;
    const bool overlaps = draw(a).overlaps(draw(b));
    ASSERT_EQ(overlaps, (a & b).any()) << trial;
  }
}

MOEFUSE_DEVICE_SUITE(LayerWorkspace);

// Sizes depend on the configuration alone, so the bank's memory can be an address that nothing reads.
Experts unbacked_bank(const ExpertsConfig& config, Device device) {
  alignas(256) static std::byte address;
  const auto bytes = static_cast<std::int64_t>(packed_bytes(config, device));
  return {config, MutableView::dense(&address, DType::kU8, {config.experts, bytes}, device)};
}

void expect_rising_and_capped(const Experts& experts, int top_k) {
  std::size_t previous = 0;
  std::size_t previous_grouped = 0;
  for (std::int64_t tokens = 0; tokens * top_k < (1LL << 31); tokens += 1 + (tokens / 128)) {
    const std::size_t bytes = experts.workspace_bytes(tokens, top_k);
    const std::size_t grouped = experts.grouped_workspace_bytes(std::min<std::int64_t>(tokens, 1 << 22));
    ASSERT_TRUE(previous <= bytes && bytes <= kMaxWorkspaceBytes && previous_grouped <= grouped)
        << to_string(experts.config().format) << ", " << tokens << " tokens, top " << top_k;
    previous = bytes;
    previous_grouped = grouped;
  }
}

TEST_P(LayerWorkspace, NeverShrinksAndStaysUnderTheCap) {
  const auto check = [&](ExpertsConfig config, int top_k) {
    for (const Format format : {Format::kBF16, Format::kFP8, Format::kNVFP4}) {
      config.format = format;
      expect_rising_and_capped(unbacked_bank(config, device()), top_k);
    }
  };
  check({.experts = 1, .hidden = 16, .intermediate = 16}, 1);
  check({.experts = 256, .hidden = 7168, .intermediate = 256}, 8);
  check({.experts = 32, .hidden = 7168, .intermediate = 2048}, 8);
  check({.experts = kMaxExperts, .hidden = kMaxWidth, .intermediate = kMaxWidth}, kMaxTopK);
}

TEST_P(LayerWorkspace, DependsOnShapesAlone) {
  const SmallLayer layer(device());
  const std::size_t bytes = unbacked_bank(layer.experts.config(), device()).workspace_bytes(77, 2);
  layer.run(layer.call);
  EXPECT_EQ(layer.experts.workspace_bytes(77, 2), bytes);
  expect_refusal("the number of tokens is -1", [&] { std::ignore = layer.experts.workspace_bytes(-1, 2); });
}

TEST_P(LayerWorkspace, MayStartAnywhereAndNothingBesideItIsWritten) {
  SmallLayer layer(device());
  const std::int64_t bytes = layer.call.options.launch.workspace.shape[0];
  for (const int offset : {0, 1, 64, 127}) {
    const MutableView memory = layer.pool.dirty_bytes(bytes + 512);
    Call call = layer.call;
    call.options.launch.workspace = memory.slice(0, offset, bytes);
    EXPECT_TRUE(layer.works(call));
    EXPECT_TRUE(bytes_of(memory.slice(0, 0, offset)) == std::vector<std::uint8_t>(offset, 0xFF));
    EXPECT_TRUE(bytes_of(memory.slice(0, offset + bytes, 256)) == std::vector<std::uint8_t>(256, 0xFF));
  }
}

TEST_P(LayerWorkspace, MayBeAbsentButNotShort) {
  const SmallLayer layer(device());
  const std::int64_t bytes = layer.call.options.launch.workspace.shape[0];
  layer.expect_refusal(fmt::format("workspace has {} bytes, but this call needs {}", bytes - 1, bytes),
                       [](Call& c) { --c.options.launch.workspace.shape[0]; });
  layer.expect_refusal("workspace has strides [2]", [](Call& c) { c.options.launch.workspace.strides[0] = 2; });
  Call call = layer.call;
  call.options.launch = {};
  EXPECT_TRUE(layer.works(call));
}

// Over 2^21 routes make three chunks. Few ids are the bank's, which keeps the work small.
TEST_P(LayerWorkspace, CarriesEveryOperandThroughChunks) {
  constexpr int kTokens = 70001;
  Pool pool(device());
  const ExpertWeights weights = pool.experts(Format::kFP8, 3, 16, 16);
  const MutableView shared_weights = pool.normal(DType::kF32, {kTokens});
  const std::vector<Bank> banks = {
      {.experts = Experts(weights.slice_experts(0, 1)), .shared = true, .shared_weights = shared_weights},
      {.experts = Experts(weights)}};
  const Input x{.values = reshaped(pool.matrix(Format::kFP8, 1, kTokens, 16).data, {kTokens, 16}),
                .scales = pool.normal(DType::kF32, {kTokens, 1}, 0.01F)};
  const Routes routes{pool.indices({kTokens, kMaxTopK}, 96),
                      pool.normal(DType::kBF16, {kMaxTopK, kTokens}).transposed(0, 1)};
  const MutableView add = pool.normal(DType::kBF16, {kTokens, 16});
  const MutableView out = pool.empty(DType::kF32, {kTokens, 24}).slice(1, 0, 16);

  const auto bytes = static_cast<std::int64_t>(workspace_bytes(banks, kTokens, kMaxTopK));
  EXPECT_EQ(bytes, workspace_bytes(banks, kTokens / 2, kMaxTopK));
  forward(banks, x, routes, out, {.add = add, .launch = {.workspace = pool.empty(DType::kU8, {bytes})}});

  const std::vector<reference::Bank> oracle = {
      {.weights = weights.slice_experts(0, 1), .shared = true, .shared_weights = shared_weights}, {.weights = weights}};
  reference::Sample sample = reference::spread_sample(kTokens, 200);
  sample.insert(sample.end(), {23333, 23334, 46667, 46668});  // either side of each cut
  EXPECT_TRUE(
      agrees(out, reference::forward(oracle, x, routes, {.add = add, .sample = sample}), sample, Precision::kFP8));
}

}  // namespace
}  // namespace moefuse::test::layer
