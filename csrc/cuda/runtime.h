// What the kernels need from PyTorch, so that no .cu file includes its headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "cuda/plan.h"

struct CUstream_st;

namespace normops::cuda {

CUstream_st* current_stream();
Card current_card();

// Throws if the last launch failed.
void check_launch();

// Uninitialized device memory from the caching allocator. That orders reuse by stream, so the
// memory may be released as soon as the last kernel that uses it has been launched.
std::shared_ptr<void> allocate_scratch(size_t bytes);

template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(allocate_scratch(count * sizeof(T))) {}

  T* get() const { return static_cast<T*>(memory_.get()); }

 private:
  std::shared_ptr<void> memory_;
};

}  // namespace normops::cuda
