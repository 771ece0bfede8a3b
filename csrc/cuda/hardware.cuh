// What a kernel asks of the card beyond arithmetic. The host emulation replaces this file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>

#include <cassert>
#include <cstdint>

#define NORMOPS_UNROLL _Pragma("unroll")

namespace normops::cuda {

__device__ __forceinline__ unsigned char* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

// The same value, of which the compiler then knows nothing. That keeps it from holding on to what
// it has derived from the value before.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Fails the launch, as PyTorch's kernels do. The error surfaces when the host next waits.
#define NORMOPS_DEVICE_CHECK(condition, message)           \
  if (!(condition)) {                                      \
    __assert_fail(message, __FILE__, __LINE__, "normops"); \
  }

// Several words in one call, so that the emulation need not change threads for each.
template <int kCount>
__device__ __forceinline__ void shuffle_xor(unsigned mask, uint32_t (&words)[kCount],
                                            int distance) {
  NORMOPS_UNROLL
  for (uint32_t& word : words) {
    word = __shfl_xor_sync(mask, word, distance);
  }
}

// The accesses to global memory that the emulation counts.
__device__ __forceinline__ uint4 load_quad(const uint4* from) { return *from; }

__device__ __forceinline__ void store_quad(uint4* to, uint4 words) { __stwb(to, words); }

template <class T>
__device__ __forceinline__ T load_parameter(const T* from) {
  return *from;
}

__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(global));
}

// 16 bytes from global to shared memory. From Ampere on they take no register on their way, and
// have arrived only after the thread's next `finish_copies`.
__device__ __forceinline__ void start_copy(void* shared, const void* global) {
  __pipeline_memcpy_async(shared, global, 16);
}

__device__ __forceinline__ void finish_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

// The rest came with Hopper. On an older card no launch starts early, and none has clusters.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define NORMOPS_FROM_HOPPER(...) __VA_ARGS__
#else
#define NORMOPS_FROM_HOPPER(...)
#endif

// Once every block has called this, a launch that follows may take the places that they leave.
__device__ __forceinline__ void let_next_launch_start() {
  NORMOPS_FROM_HOPPER(asm volatile("griddepcontrol.launch_dependents;"));
}

// Until then, a launch that follows may read only what was there before the op, and write nothing.
__device__ __forceinline__ void await_earlier_launch() {
  NORMOPS_FROM_HOPPER(asm volatile("griddepcontrol.wait;" : : : "memory"));
}

// A block's shared memory exists only once it runs. So every thread calls the first of these as it
// starts, and the second before it uses `shared_memory_of`.
__device__ __forceinline__ void announce_to_cluster() {
  NORMOPS_FROM_HOPPER(asm volatile("barrier.cluster.arrive.relaxed;"));
}

__device__ __forceinline__ void await_cluster() {
  NORMOPS_FROM_HOPPER(asm volatile("barrier.cluster.wait;" : : : "memory"));
}

__device__ __forceinline__ void sync_cluster() {
  NORMOPS_FROM_HOPPER(asm volatile("barrier.cluster.arrive;" : : : "memory"));
  await_cluster();
}

__device__ __forceinline__ unsigned char* shared_memory_of([[maybe_unused]] unsigned rank) {
  void* bytes = shared_memory();
  NORMOPS_FROM_HOPPER(bytes = __cluster_map_shared_rank(bytes, rank));
  return static_cast<unsigned char*>(bytes);
}

#undef NORMOPS_FROM_HOPPER

}  // namespace normops::cuda
