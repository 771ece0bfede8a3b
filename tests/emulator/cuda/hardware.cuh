// Stands in for csrc/cuda/hardware.cuh, so that the host compiler can build the kernels unchanged.
#pragma once

// NVIDIA's own conversions, which have host versions.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "scheduler.h"

#define NORMOPS_UNROLL
#define NORMOPS_DEVICE_CHECK(condition, message) \
  if (!(condition)) {                            \
    emulator::fail_check(message);               \
  }

// Static shared memory would escape the launch's limit, the poison and the bounds checks.
#undef __shared__
#pragma GCC poison __shared__

namespace normops::cuda {

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names
inline const emulator::Index& threadIdx = emulator::builtins.thread;
inline const emulator::Index& blockIdx = emulator::builtins.block;
inline const emulator::Index& blockDim = emulator::builtins.block_size;
inline const emulator::Index& gridDim = emulator::builtins.grid_size;

inline int __ffs(int x) { return __builtin_ffs(x); }

inline int __clz(int x) { return __builtin_clz(x); }

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_all(true, line); }

inline int __syncthreads_and(bool condition, int line = __builtin_LINE()) {
  return emulator::block_all(condition, line) ? 1 : 0;
}

inline bool __all_sync(unsigned mask, bool condition, int line = __builtin_LINE()) {
  return emulator::warp_all(mask, condition, line);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

template <int kCount>
void shuffle_xor(unsigned mask, uint32_t (&words)[kCount], int distance,
                 int line = __builtin_LINE()) {
  static_assert(kCount <= emulator::kMostShuffledWords);
  emulator::shuffle(mask, words, kCount, static_cast<int>(threadIdx.x % kWarp) ^ distance, line);
}

inline unsigned char* shared_memory() { return emulator::builtins.shared; }

inline int opaque(int value) { return value; }

inline uint4 load_quad(const uint4* from) {
  emulator::traffic.loaded_bytes += sizeof(uint4);
  return *from;
}

inline void store_quad(uint4* to, uint4 words) {
  emulator::check_may_write();
  emulator::traffic.stored_bytes += sizeof(uint4);
  *to = words;
}

template <class T>
T load_parameter(const T* from) {
  ++emulator::traffic.parameter_loads;
  return *from;
}

// Reads, so that AddressSanitizer checks the address.
inline void prefetch(const void* global) {
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(global);
}

inline void start_copy(void* shared, const void* global) {
  emulator::pending_copies().push_back({shared, load_quad(static_cast<const uint4*>(global))});
}

inline void finish_copies() {
  for (const auto& [shared, words] : emulator::pending_copies()) {
    *static_cast<uint4*>(shared) = words;
  }
  emulator::pending_copies().clear();
}

inline void let_next_launch_start() {}

using emulator::announce_to_cluster;
using emulator::await_earlier_launch;
using emulator::shared_memory_of;

inline void await_cluster(int line = __builtin_LINE()) { emulator::await_cluster(line); }

inline void sync_cluster(int line = __builtin_LINE()) {
  announce_to_cluster();
  await_cluster(line);
}

}  // namespace normops::cuda
