// The one list of codecs.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <tuple>

#include "cuda/experts/codecs/direct.cuh"
#include "cuda/experts/codecs/fp8.cuh"
#include "cuda/experts/codecs/mxfp4.cuh"
#include "cuda/experts/codecs/nf3.cuh"
#include "cuda/experts/codecs/nvfp4.cuh"

namespace moefuse::cuda {

using Codecs = std::tuple<Bf16Codec, F16Codec, Fp8Codec, Fp8Bf16Codec, Mxfp4Codec, Mxfp4Fp8Codec, Nvfp4Codec, Nf3Codec>;

// Returns use(codec) for the codec that runs a bank. The layer has already refused what none of them runs.
template <std::size_t kIndex = 0, class Use>
decltype(auto) with_codec(const ExpertsConfig& config, Use use) {
  using Codec = std::tuple_element_t<kIndex, Codecs>;
  if (Codec::Traits::kFormat == config.format &&
      (Codec::kOperand == DType::kE4M3) == (config.precision() == Precision::kFP8)) {
    return use(Codec());
  }
  if constexpr (kIndex + 1 < std::tuple_size_v<Codecs>) {
    return with_codec<kIndex + 1>(config, use);
  } else {
    throw std::logic_error("no codec runs this format in this precision");
  }
}

}  // namespace moefuse::cuda
