// Devices, views, copies, random values and timing.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstring>

#include "formats/helpers.hpp"
#include "moefuse/error.hpp"
#include "moefuse/timing.hpp"
#include "support/device_test.hpp"

namespace moefuse::test::formats_suite {
namespace {

MOEFUSE_DEVICE_SUITE(Tensors);

// Whether a dense host copy holds what `view`, a host view of up to four axes, points at.
bool holds_elements_of(const Tensor& dense, TensorView view) {
  while (view.rank < kMaxRank) view = view.batched();
  const int size = size_of(view.dtype);
  const std::int64_t cols = view.shape[3];
  const std::int64_t run = view.strides[3] == 1 ? cols : 1;
  for (std::int64_t index = 0; index < view.elements(); index += run) {
    std::int64_t offset = 0;
    for (std::int64_t axis = kMaxRank - 1, rest = index; axis >= 0; rest /= view.shape[axis--]) {
      offset += rest % view.shape[axis] * view.strides[axis];
    }
    const char* const expected = static_cast<const char*>(view.data) + (offset * size);
    if (std::memcmp(&dense.values<char>()[index * size], expected, run * size) != 0) return false;
  }
  return true;
}

TEST(Devices, AreNamedAndParsed) {
  EXPECT_EQ(available_devices().front(), Device::cpu());
  for (const Device device : available_devices()) {
    EXPECT_EQ(parse_device(to_string(device)), device);
    EXPECT_FALSE(device_name(device).empty());
  }
  EXPECT_EQ(parse_device("cuda"), Device::cuda(0));
  EXPECT_EQ(parse_device("cuda:12"), Device::cuda(12));
  for (const char* text : {"", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999"}) {
    EXPECT_TRUE(refused("expected cpu, cuda or cuda:N", [&] { parse_device(text); })) << text;
  }
  EXPECT_THROW(Tensor(DType::kU8, {1}, Device::cuda(1000)), DeviceError);
}

TEST(Views, KnowTheirShape) {
  const Tensor tensor(DType::kF32, {2, 3, 4});
  const TensorView view = tensor;
  EXPECT_EQ(view.strides, (Extents{12, 4, 1, 0}));
  EXPECT_TRUE(view.batched().is_dense());
  EXPECT_TRUE(view.slice(0, 1, 1).slice(1, 1, 2).is_dense());
  EXPECT_FALSE(view.slice(2, 0, 2).is_dense());
  EXPECT_FALSE(view.transposed(0, 1).is_dense());
  EXPECT_EQ(view.slice(1, 3, 0).elements(), 0);
  EXPECT_EQ(TensorView{}.elements(), 0);
  EXPECT_EQ(Tensor(DType::kF32, {}).view().elements(), 1);
  EXPECT_TRUE(TensorView::dense(nullptr, DType::kF32, {0, 8}).present());

  EXPECT_TRUE(refused("along axis 2 of shape [2, 3, 4]", [&] { return view.slice(2, 2, 2, 2); }));
  EXPECT_TRUE(refused("axis is 3", [&] { return view.transposed(0, 3); }));
  EXPECT_TRUE(refused("at most 4 axes", [&] { return view.batched().batched(); }));
  EXPECT_TRUE(refused("negative or too large", [] { return Tensor(DType::kF32, {2, -1}); }));
  EXPECT_TRUE(refused("negative or too large", [] { return Tensor(DType::kF32, {1LL << 31, 1LL << 31}); }));
}

TEST_P(Tensors, CopyWithAnyStridesBothWays) {
  using Cut = MutableView (*)(const MutableView&);
  const std::vector<Cut> cuts{
      [](const MutableView& v) { return v; },
      [](const MutableView& v) { return v.slice(3, 2, 5); },
      [](const MutableView& v) { return v.slice(1, 1, 2, 2).slice(3, 7, 1); },
      [](const MutableView& v) { return v.transposed(0, 3).transposed(1, 2); },
      [](const MutableView& v) { return v.slice(0, 1, 1).slice(2, 0, 0); },
  };
  const Tensor bytes = normal(DType::kF32, {2 * 3 * 4 * 5 * 8}, Device::cpu(), 1);
  for (const DType dtype : {DType::kU8, DType::kF16, DType::kI32, DType::kI64}) {
    const auto host = MutableView::dense(bytes.view().data, dtype, {3, 4, 5, 8});
    const Tensor there = copy_to(host, device());
    for (const Cut cut : cuts) {
      EXPECT_TRUE(holds_elements_of(copy_to(cut(there), Device::cpu()), cut(host)));
      EXPECT_TRUE(holds_elements_of(copy_to(copy_to(cut(host), device()), Device::cpu()), cut(host)));
      for (const Device target : {device(), Device::cpu()}) {
        for (const MutableView& source : {host, there.view()}) {
          const Tensor into(dtype, host.sizes(), target);
          copy(cut(source), cut(into));
          EXPECT_TRUE(holds_elements_of(copy_to(cut(into), Device::cpu()), cut(host)));
        }
      }
    }
  }
}

TEST_P(Tensors, CopyLargerThanTheStagingBuffers) {
  const Tensor host = normal(DType::kF32, {2, 1300, 1031}, Device::cpu(), 2);
  const auto one_row = TensorView::dense(host.view().data, DType::kF32, {host.view().elements()});
  for (const TensorView& view : {TensorView(host), one_row, TensorView(host).slice(2, 9, 1000)}) {
    EXPECT_TRUE(holds_elements_of(copy_to(copy_to(view, device()), Device::cpu()), view));
  }
}

// A shard of a mapped checkpoint must not page in the other shards' bytes, and a file aligns nothing.
TEST_P(Tensors, AColumnSliceReadsOnlyItsOwnBytes) {
  constexpr int kRows = 8;
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  auto* const memory =
      static_cast<char*>(mmap(nullptr, kRows * 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_NE(memory, MAP_FAILED);
  for (int row = 0; row < kRows; ++row) {
    char* const own = memory + (((2 * row) + 1) * page);
    ASSERT_EQ(mprotect(own, page, PROT_READ | PROT_WRITE), 0);
    std::memset(own, row + 1, page);
  }
  const auto whole = TensorView::dense(memory + 1, DType::kF32, {kRows, page / 2});
  const TensorView shard = whole.slice(1, page / 4, (page / 4) - 1);
  for (const TensorView& view : {shard, shard.transposed(0, 1)}) {
    EXPECT_TRUE(holds_elements_of(copy_to(copy_to(view, device()), Device::cpu()), view));
  }
  munmap(memory, kRows * 2 * page);
}

TEST_P(Tensors, CopiesRefuseMismatches) {
  const Tensor tensor(DType::kF32, {2, 3}, device());
  EXPECT_THROW(copy(tensor, Tensor(DType::kI32, {2, 3})), TypeError);
  EXPECT_THROW(convert(tensor, DType::kU8), TypeError);
  EXPECT_TRUE(refused("shape [2, 3] to shape [3, 2]", [&] { copy(tensor, Tensor(DType::kF32, {3, 2})); }));
  EXPECT_TRUE(refused("null pointer", [&] { copy(TensorView::dense(nullptr, DType::kF32, {2, 3}), tensor); }));
  EXPECT_FALSE(copy_to({}, device()).view().present());
}

TEST_P(Tensors, NormalValuesDependOnlyOnSeedAndIndex) {
  const auto draw = [](Device where, std::int64_t count, std::uint64_t seed) {
    const Tensor tensor(DType::kF32, {count}, where);
    fill_normal(tensor, seed, 2);
    return values_of<float>(tensor);
  };
  constexpr int kCount = 100'001;
  const Floats values = draw(device(), kCount, 7);
  const Floats other_seed = draw(device(), kCount, 8);
  const Floats start_on_cpu = draw(Device::cpu(), 99, 7);
  for (std::size_t i = 0; i < start_on_cpu.size(); ++i) EXPECT_NEAR(values[i], start_on_cpu[i], 1e-5);

  const auto mean = [&](const std::function<double(int)>& term) {
    double sum = 0;
    for (int i = 1; i < kCount; ++i) sum += term(i);
    return sum / (kCount - 1);
  };
  // Each bound is about five standard errors.
  EXPECT_NEAR(mean([&](int i) { return values[i]; }), 0, 0.03);
  EXPECT_NEAR(mean([&](int i) { return std::pow(values[i], 2); }), 4, 0.09);
  EXPECT_NEAR(mean([&](int i) { return std::pow(values[i], 4); }), 48, 2.5);
  EXPECT_NEAR(mean([&](int i) { return values[i] * values[i - 1]; }), 0, 0.06);
  EXPECT_NEAR(mean([&](int i) { return values[i] * other_seed[i]; }), 0, 0.06);
}

TEST_P(Tensors, TimedWorkRunsAndSurvivesAnError) {
  EXPECT_TRUE(refused("stop", [&] { time_runs(device(), 1, [](Stream) { throw std::invalid_argument("stop"); }); }));
  const Tensor tensor = tensor_of(Floats(1000), DType::kF32, {1000}, device());
  const std::vector<double> times = time_runs(device(), 3, [&](Stream stream) { fill_normal(tensor, 1, 1, stream); });
  EXPECT_EQ(times.size(), 3U);
  EXPECT_NE(values_of<float>(tensor).back(), 0);
}

}  // namespace
}  // namespace moefuse::test::formats_suite
