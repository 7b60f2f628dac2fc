#include "cuda/experts/codecs/nf3.cuh"
#include "cuda/experts/instantiate.cuh"

template const moefuse::cuda::BankKernels& moefuse::cuda::kernels_of<moefuse::cuda::Nf3Codec>();
