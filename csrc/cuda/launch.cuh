// The one way to start a kernel, and the only file that the host emulation replaces.
//
// A kernel is a struct of its arguments, with a `run()`, and launch bounds `kMostThreads` and
// `kLeastBlocks`. All of its shared memory is dynamic, so that the launch states the whole of it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <stdexcept>

#include "cuda/plan.h"
#include "cuda/runtime.h"

#define NORMOPS_UNROLL _Pragma("unroll")

namespace normops::cuda {

__device__ __forceinline__ unsigned char* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kMostThreads, Kernel::kLeastBlocks)
    run_kernel(const __grid_constant__ Kernel kernel) {
  kernel.run();
}

template <class Kernel>
void launch(const Kernel& kernel, const Grid& grid) {
  if (grid.blocks > INT32_MAX) {
    throw std::length_error("normops: the tensor needs more blocks than one CUDA launch can have");
  }
  run_kernel<<<static_cast<unsigned>(grid.blocks), grid.threads, grid.shared_bytes,
               current_stream()>>>(kernel);
  check_launch();
}

}  // namespace normops::cuda
