// The one list of codecs.
#pragma once

#include <tuple>

#include "cuda/experts/codecs/direct.cuh"
#include "cuda/experts/codecs/fp8.cuh"
#include "cuda/experts/codecs/mxfp4.cuh"
#include "cuda/experts/codecs/nf3.cuh"
#include "cuda/experts/codecs/nvfp4.cuh"

namespace moefuse::cuda {

using Codecs = std::tuple<Bf16Codec, F16Codec, Fp8Codec, Fp8Bf16Codec, Mxfp4Codec, Mxfp4Fp8Codec, Nvfp4Codec, Nf3Codec>;

}  // namespace moefuse::cuda
