#include "cuda/experts/codecs/nvfp4.cuh"
#include "cuda/experts/instantiate.cuh"

template const moefuse::cuda::BankKernels& moefuse::cuda::kernels_of<moefuse::cuda::Nvfp4Codec>();
