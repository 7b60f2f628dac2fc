// wgmma with the weights in registers (64 rows) and the tokens in shared memory (any width from 8 to 160).
#pragma once

#include <cstdint>

#include "cuda/experts/ptx.cuh"
#include "moefuse/tensor.hpp"

namespace moefuse::cuda {

// Describes token rows of 128 bytes under the 128-byte swizzle, in a buffer at a multiple of 1024. `start` is a shared
// address over 16, and adding 2 to it moves one wgmma along K.
MOEFUSE_DEVICE std::uint64_t token_descriptor(std::uint32_t start) {
  constexpr std::uint64_t kEightRowsApart = std::uint64_t{1024 >> 4} << 32;
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  return kSwizzle128 | kEightRowsApart | start;
}

MOEFUSE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MOEFUSE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
MOEFUSE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// sums = weights x tokens (+ sums), asynchronously.
// Thread t holds sums[4 j + 2 half + e] for token 8 j + 2 (t % 4) + e.
template <int kWidth>
struct Wgmma;

// The instruction names its registers one by one: first the sums, then the six inputs, whose numbers each width lists.
// clang-format off
#define MOEFUSE_SUMS_8(FIRST, NEXT) FIRST(0) NEXT(1) NEXT(2) NEXT(3)
#define MOEFUSE_SUMS_16(FIRST, NEXT) MOEFUSE_SUMS_8(FIRST, NEXT) NEXT(4) NEXT(5) NEXT(6) NEXT(7)
#define MOEFUSE_SUMS_24(FIRST, NEXT) MOEFUSE_SUMS_16(FIRST, NEXT) NEXT(8) NEXT(9) NEXT(10) NEXT(11)
#define MOEFUSE_SUMS_32(FIRST, NEXT) MOEFUSE_SUMS_24(FIRST, NEXT) NEXT(12) NEXT(13) NEXT(14) NEXT(15)
#define MOEFUSE_SUMS_40(FIRST, NEXT) MOEFUSE_SUMS_32(FIRST, NEXT) NEXT(16) NEXT(17) NEXT(18) NEXT(19)
#define MOEFUSE_SUMS_48(FIRST, NEXT) MOEFUSE_SUMS_40(FIRST, NEXT) NEXT(20) NEXT(21) NEXT(22) NEXT(23)
#define MOEFUSE_SUMS_56(FIRST, NEXT) MOEFUSE_SUMS_48(FIRST, NEXT) NEXT(24) NEXT(25) NEXT(26) NEXT(27)
#define MOEFUSE_SUMS_64(FIRST, NEXT) MOEFUSE_SUMS_56(FIRST, NEXT) NEXT(28) NEXT(29) NEXT(30) NEXT(31)
#define MOEFUSE_SUMS_72(FIRST, NEXT) MOEFUSE_SUMS_64(FIRST, NEXT) NEXT(32) NEXT(33) NEXT(34) NEXT(35)
#define MOEFUSE_SUMS_80(FIRST, NEXT) MOEFUSE_SUMS_72(FIRST, NEXT) NEXT(36) NEXT(37) NEXT(38) NEXT(39)
#define MOEFUSE_SUMS_88(FIRST, NEXT) MOEFUSE_SUMS_80(FIRST, NEXT) NEXT(40) NEXT(41) NEXT(42) NEXT(43)
#define MOEFUSE_SUMS_96(FIRST, NEXT) MOEFUSE_SUMS_88(FIRST, NEXT) NEXT(44) NEXT(45) NEXT(46) NEXT(47)
#define MOEFUSE_SUMS_104(FIRST, NEXT) MOEFUSE_SUMS_96(FIRST, NEXT) NEXT(48) NEXT(49) NEXT(50) NEXT(51)
#define MOEFUSE_SUMS_112(FIRST, NEXT) MOEFUSE_SUMS_104(FIRST, NEXT) NEXT(52) NEXT(53) NEXT(54) NEXT(55)
#define MOEFUSE_SUMS_120(FIRST, NEXT) MOEFUSE_SUMS_112(FIRST, NEXT) NEXT(56) NEXT(57) NEXT(58) NEXT(59)
#define MOEFUSE_SUMS_128(FIRST, NEXT) MOEFUSE_SUMS_120(FIRST, NEXT) NEXT(60) NEXT(61) NEXT(62) NEXT(63)
#define MOEFUSE_SUMS_136(FIRST, NEXT) MOEFUSE_SUMS_128(FIRST, NEXT) NEXT(64) NEXT(65) NEXT(66) NEXT(67)
#define MOEFUSE_SUMS_144(FIRST, NEXT) MOEFUSE_SUMS_136(FIRST, NEXT) NEXT(68) NEXT(69) NEXT(70) NEXT(71)
#define MOEFUSE_SUMS_152(FIRST, NEXT) MOEFUSE_SUMS_144(FIRST, NEXT) NEXT(72) NEXT(73) NEXT(74) NEXT(75)
#define MOEFUSE_SUMS_160(FIRST, NEXT) MOEFUSE_SUMS_152(FIRST, NEXT) NEXT(76) NEXT(77) NEXT(78) NEXT(79)
#define MOEFUSE_FIRST_NAME(n) "%" #n
#define MOEFUSE_NEXT_NAME(n) ", %" #n
#define MOEFUSE_FIRST_SUM(n) "+f"(sums[n])
#define MOEFUSE_NEXT_SUM(n) , "+f"(sums[n])

#define MOEFUSE_WGMMA(types, transposes, width, w0, w1, w2, w3, descriptor, adds)                    \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #adds ", 0;"                                       \
               "wgmma.mma_async.sync.aligned.m64n" #width types                                      \
               " {" MOEFUSE_SUMS_##width(MOEFUSE_FIRST_NAME, MOEFUSE_NEXT_NAME) "},"                 \
               " {%" #w0 ", %" #w1 ", %" #w2 ", %" #w3 "}, %" #descriptor ", p, 1, 1" transposes "; }" \
               : MOEFUSE_SUMS_##width(MOEFUSE_FIRST_SUM, MOEFUSE_NEXT_SUM)                           \
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(tokens), "r"(add))

#define MOEFUSE_DEFINE_WGMMA(width, ...)                                                                    \
  template <>                                                                                               \
  struct Wgmma<width> {                                                                                     \
    template <DType kType>                                                                                  \
    static MOEFUSE_DEVICE void run(float* sums, const std::uint32_t* weights, std::uint64_t tokens, int add) { \
      if constexpr (kType == DType::kBF16) MOEFUSE_WGMMA("k16.f32.bf16.bf16", ", 0", width, __VA_ARGS__);   \
      if constexpr (kType == DType::kF16) MOEFUSE_WGMMA("k16.f32.f16.f16", ", 0", width, __VA_ARGS__);      \
      if constexpr (kType == DType::kE4M3) MOEFUSE_WGMMA("k32.f32.e4m3.e4m3", "", width, __VA_ARGS__);      \
    }                                                                                                       \
  };

MOEFUSE_DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9)
MOEFUSE_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13)
MOEFUSE_DEFINE_WGMMA(24, 12, 13, 14, 15, 16, 17)
MOEFUSE_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21)
MOEFUSE_DEFINE_WGMMA(40, 20, 21, 22, 23, 24, 25)
MOEFUSE_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29)
MOEFUSE_DEFINE_WGMMA(56, 28, 29, 30, 31, 32, 33)
MOEFUSE_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37)
MOEFUSE_DEFINE_WGMMA(72, 36, 37, 38, 39, 40, 41)
MOEFUSE_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45)
MOEFUSE_DEFINE_WGMMA(88, 44, 45, 46, 47, 48, 49)
MOEFUSE_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53)
MOEFUSE_DEFINE_WGMMA(104, 52, 53, 54, 55, 56, 57)
MOEFUSE_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61)
MOEFUSE_DEFINE_WGMMA(120, 60, 61, 62, 63, 64, 65)
MOEFUSE_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69)
MOEFUSE_DEFINE_WGMMA(136, 68, 69, 70, 71, 72, 73)
MOEFUSE_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77)
MOEFUSE_DEFINE_WGMMA(152, 76, 77, 78, 79, 80, 81)
MOEFUSE_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85)
// clang-format on

}  // namespace moefuse::cuda
