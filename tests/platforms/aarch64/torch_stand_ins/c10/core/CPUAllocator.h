// As much of torch's header as cpu/runtime.cpp needs.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace c10 {

inline constexpr std::align_val_t kAlignment{64};
using DataPtr = std::unique_ptr<void, void (*)(void*)>;

struct Allocator {
  DataPtr allocate(size_t bytes) {
    return {operator new(bytes, kAlignment), [](void* data) { operator delete(data, kAlignment); }};
  }
};

inline Allocator* GetCPUAllocator() {
  static Allocator allocator;
  return &allocator;
}

}  // namespace c10
