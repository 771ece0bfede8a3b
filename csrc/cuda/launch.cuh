// The one way to start a kernel. The host emulation replaces this file.
//
// A kernel is a struct of its arguments, with a `run()`, and launch bounds `kMostThreads` and
// `kLeastBlocks`. All of its shared memory is dynamic, so that the launch states the whole of it.
#pragma once

#include <stdexcept>

#include "cuda/hardware.cuh"
#include "cuda/plan.h"
#include "cuda/runtime.h"

namespace normops::cuda {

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
