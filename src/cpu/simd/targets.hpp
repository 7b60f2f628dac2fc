// The instruction sets that the kernels are compiled for. Include this before any of Highway's headers.
#pragma once

// The decoders shuffle bytes within 128-bit blocks, so the floor is SSSE3 on x86 and Highway's emulation of 128-bit
// vectors elsewhere, never its one-lane fallback.
#define HWY_WANT_SSSE3 1
#define HWY_BROKEN_EMU128 0
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSSE3 | HWY_NEON | HWY_EMU128))
