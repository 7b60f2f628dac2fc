// Single safetensors files, sound and unsound.
#include <sys/stat.h>

#include <map>

#include "checkpoint/synthetic.hpp"
#include "support/device_test.hpp"

namespace moefuse::test {
namespace {

namespace fs = std::filesystem;

MOEFUSE_DEVICE_SUITE(SafetensorsFiles);

std::string file_of(std::string_view header, std::string_view data, std::optional<std::uint64_t> claimed = {}) {
  const std::uint64_t length = claimed.value_or(header.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header).append(data);
}

std::string one_tensor(std::string_view dtype, std::string_view shape, std::string_view offsets) {
  return file_of(fmt::format(R"({{"w": {{"dtype": "{}", "shape": {}, "data_offsets": {}}}}})", dtype, shape, offsets),
                 "12345678");
}

TEST_P(SafetensorsFiles, TensorsComeBackAsTheyWereWritten) {
  Random random(1);
  const Tensor matrix = copy_to(random_tensor(DType::kBF16, {3, 5}, random), device());
  const std::vector<Tensor> others{tensor_of(DType::kU8, {3}, {1, 2, 3}), tensor_of(DType::kI64, {2}, {-4, 5}),
                                   tensor_of(DType::kF32, {}, {6}), Tensor(DType::kF16, {0, 4})};
  const std::vector<NamedTensor> tensors{{"a \"b\"\n é", others[0]},
                                         {"b", matrix.view().transposed(0, 1)},
                                         {"c", others[1]},
                                         {"d", others[2]},
                                         {"e", others[3]}};
  const Scratch folder;
  folder.write("x.safetensors", "an older file");
  write_safetensors(folder.path() / "x.safetensors", tensors);

  const Safetensors file(folder.path() / "x.safetensors");
  EXPECT_EQ(folder.names(), std::vector<std::string>{"x.safetensors"});
  EXPECT_EQ(file.names().size(), tensors.size());
  for (const auto& [name, view] : tensors) EXPECT_TRUE(same_bits(file.tensor(name), view)) << name;
  EXPECT_FALSE(file.contains("f"));
  EXPECT_TRUE(refuses([&] { std::ignore = file.tensor("f"); }, {"x.safetensors", R"(has no tensor "f")"}));
}

TEST(SafetensorsFile, MisalignedTensorsAreAligned) {
  const Scratch folder;
  std::string header = R"({"w": {"dtype": "I32", "shape": [1], "data_offsets": [0, 4]}})";
  header.resize(65, ' ');
  folder.write("x", file_of(header, std::string_view("\x07\0\0\0", 4)));
  const Safetensors file(folder.path() / "x");
  const void* data = file.tensor("w").data;
  ASSERT_EQ(reinterpret_cast<std::uintptr_t>(data) % 4, 0);
  EXPECT_EQ(*static_cast<const std::int32_t*>(data), 7);
}

TEST(SafetensorsFile, UnsoundFilesAreRefusedWithTheCause) {
  const std::string twice = R"({"v": {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]},
                                "w": {"dtype": "U8", "shape": [4], "data_offsets": [4, 8]}})";
  for (const auto& [bytes, says] : std::map<std::string, std::string>{
           {"", "is empty"},
           {"1234", "is truncated"},
           {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"},
           {"<!DOCTYPE html><html>", "not a safetensors file"},
           {file_of("{}", "", 3), "is truncated"},
           {file_of("{}", "", ~std::uint64_t{0}), "the limit is 128 MiB"},
           {file_of("{\"w\": \x1b", ""), "not valid UTF-8 JSON"},
           {file_of(R"({"w": 1})", ""), "w is 1; expected an object"},
           {file_of(twice, "12345678"), R"("w" overlaps another)"},
           {one_tensor("F32", "[3]", "[0, 12]"), R"(tensor "w" ends at byte)"},
           {one_tensor("F32", "[3]", "[0, 8]"), "a span of 12 bytes"},
           {one_tensor("F32", "[-2]", "[0, 8]"), "w.shape.0 is -2"},
           {one_tensor("U8", "[4294967296, 4294967296]", "[0, 0]"), "w.shape.1"},
           {one_tensor("F32", "[2]", "[8, 0]"), "w.data_offsets.1 is 0"},
           {one_tensor("F32", "[2]", "[0]"), "[begin, end]"},
           {one_tensor("F64", "[1]", "[0, 8]"), R"(unsupported type "F64")"},
           {one_tensor("F32", "[1, 1, 1, 1, 2]", "[0, 8]"), "5 axes"}}) {
    const Scratch folder;
    folder.write("x.safetensors", bytes);
    EXPECT_TRUE(refuses([&] { std::ignore = Safetensors(folder.path() / "x.safetensors").tensor("w"); },
                        {"x.safetensors", says}));
  }
}

TEST(SafetensorsFile, APipeIsNeitherWaitedOnNorReplaced) {
  const Scratch folder;
  const fs::path pipe = folder.path() / "pipe";
  ASSERT_EQ(::mkfifo(pipe.c_str(), 0600), 0);
  EXPECT_TRUE(refuses([&] { Safetensors{pipe}; }, {"pipe", "not a regular file"}));
  EXPECT_TRUE(refuses([&] { write_safetensors(pipe, {}); }, {"pipe", "not a regular file"}));
  EXPECT_TRUE(fs::is_fifo(pipe));
}

TEST(SafetensorsFile, AFailedWriteLeavesTheOldFile) {
  const Scratch folder;
  folder.write("x", "old");
  const Tensor large = zeros(DType::kF32, {4096});
  const std::vector<NamedTensor> twice{{"w", large}, {"w", large}};
  EXPECT_TRUE(refuses<std::invalid_argument>([&] { write_safetensors(folder.path() / "x", twice); }, {"used twice"}));
  {
    const FileSizeLimit limit(1000);
    EXPECT_TRUE(
        refuses([&] { write_safetensors(folder.path() / "x", {twice.data(), 1}); }, {"cannot write", "too large"}));
  }
  EXPECT_EQ(folder.names(), std::vector<std::string>{"x"});
  EXPECT_EQ(folder.read("x"), "old");
}

}  // namespace
}  // namespace moefuse::test
