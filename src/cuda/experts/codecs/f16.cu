#include "cuda/experts/codecs/direct.cuh"
#include "cuda/experts/instantiate.cuh"

template const moefuse::cuda::BankKernels& moefuse::cuda::kernels_of<moefuse::cuda::F16Codec>();
