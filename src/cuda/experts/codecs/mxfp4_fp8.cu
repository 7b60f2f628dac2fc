#include "cuda/experts/codecs/mxfp4.cuh"
#include "cuda/experts/instantiate.cuh"

template const moefuse::cuda::BankKernels& moefuse::cuda::kernels_of<moefuse::cuda::Mxfp4Fp8Codec>();
