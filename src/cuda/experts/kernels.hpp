// The launchers behind the back end, each defined beside its kernel.
#pragma once

#include <cstddef>

#include "backend/backend.hpp"
#include "cuda/experts/params.hpp"

namespace moefuse::cuda {

struct PackParams;

struct ExpertsKernel {
  void (*function)(ExpertsParams) = nullptr;
  int threads = 0;
  std::size_t shared_bytes = 0;
  int max_width = 0;  // tokens in a tile
  int blocks_per_multiprocessor = 0;
};

// The kernels of one codec.
struct BankKernels {
  CodecShape shape;
  ExpertsKernel whole;
  ExpertsKernel paired;  // absent for some
  void (*pack)(PackParams);
};

// Each is instantiated in a source file of its own, so that they compile in parallel.
template <class Codec>
const BankKernels& kernels_of();

const BankKernels& kernels_for(const ExpertsConfig& config);

void launch_pack(const backend::PackCall& call, Stream stream);

// How many thread blocks share the sorting of `terms` terms.
int sort_slices(int terms);
void launch_plan(PlanParams params, Stream stream);
void launch_grouped_plan(GroupedPlanParams params, Stream stream);
void launch_round(const backend::RoundCall& call, backend::Queue queue);
void launch_combine(const CombineParams& params, int multiprocessors, Stream stream);

}  // namespace moefuse::cuda
