#include "cuda/runtime.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

namespace normops::cuda {

CUstream_st* current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

Card current_card() {
  Card card{};
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&card.multiprocessors, cudaDevAttrMultiProcessorCount,
                                        c10::cuda::current_device()));
  return card;
}

void check_launch() { C10_CUDA_KERNEL_LAUNCH_CHECK(); }

std::shared_ptr<void> allocate_scratch(size_t bytes) {
  const auto owner =
      std::make_shared<c10::DataPtr>(c10::cuda::CUDACachingAllocator::get()->allocate(bytes));
  return {owner, owner->get()};
}

}  // namespace normops::cuda
