// What the tests' process and the aarch64 server share: the memory of all tensors, and two pipes.
// A kernel's arguments are plain data with the same layout on both, so they are sent as they are.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "cpu/plan.h"

namespace normops::aarch64 {

// The server's file descriptors.
inline constexpr int kRequests = 0, kReplies = 1, kTensorMemory = 3;

inline constexpr size_t kTensorBytes = size_t{8} << 30;  // only the pages in use cost anything

// The kernel's arguments follow it. The reply is a cpu::Plan, the latest that the server ran.
struct Request {
  size_t kernel;  // its place in Kernels
  size_t argument_bytes;
  int64_t cache_bytes;
  int thread_count;
  bool flushes_subnormals;
};

// Aborts as a crash in a native kernel would. A test that expects an error could swallow a throw.
inline void require(bool condition, const char* failure) {
  if (!condition) {
    std::fprintf(stderr, "aarch64 emulation: %s\n", failure);
    std::abort();
  }
}

// At one address in both processes, so that a pointer means the same in each.
inline char* map_tensor_memory(int file) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): far from where Linux and QEMU put anything
  void* const address = reinterpret_cast<void*>(uintptr_t{1} << 45);
  require(mmap(address, kTensorBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) == address,
          "cannot map the tensors' memory");
  return static_cast<char*>(address);
}

// Both are false if the other process has ended. A pipe never splits a message as small as these.
inline bool send(int pipe, const void* data, size_t bytes) {
  return TEMP_FAILURE_RETRY(write(pipe, data, bytes)) == static_cast<ssize_t>(bytes);
}

inline bool receive(int pipe, void* data, size_t bytes) {
  return TEMP_FAILURE_RETRY(read(pipe, data, bytes)) == static_cast<ssize_t>(bytes);
}

}  // namespace normops::aarch64

// The hooks that tests/cpu_plans.py uses, which both processes have.
extern "C" int64_t* normops_cpu_cache_bytes();
extern "C" __attribute__((visibility("default"))) const normops::cpu::Plan*
normops_latest_cpu_plan();
