#include "cuda/experts/codecs/fp8.cuh"
#include "cuda/experts/instantiate.cuh"

template const moefuse::cuda::BankKernels& moefuse::cuda::kernels_of<moefuse::cuda::Fp8Bf16Codec>();
