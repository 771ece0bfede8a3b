// Replaces PyTorch's CPU allocator with one that keeps freed blocks for reuse.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <map>
#include <mutex>
#include <vector>

namespace normops::testing {

// As a float, near the largest. Filling a block with it wipes what an earlier call computed there.
inline constexpr int kUnwritten = 0x7F;

class Pool : public c10::Allocator {
 public:
  // It is never destroyed, since tensors can outlive a library's statics.
  static void install(Pool* pool) {
    installed = pool;
    c10::SetCPUAllocator(pool, /*priority=*/1);
  }

  c10::DataPtr allocate(size_t bytes) final {
    const size_t capacity = capacity_for(bytes);
    if (capacity == 0) {
      return c10::GetDefaultCPUAllocator()->allocate(bytes);
    }
    void* data = take(capacity);
    prepare(data, bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, raw_deleter(), c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const final {
    return [](void* data) { installed->give_back(data); };
  }

  void copy_data(void* to, const void* from, size_t bytes) const final {
    default_copy_data(to, from, bytes);
  }

 protected:
  struct Block {
    void* data;
    size_t capacity;
  };

  // With 0, PyTorch's own allocator serves the tensor.
  virtual size_t capacity_for(size_t bytes) const = 0;
  virtual void prepare(void* /*data*/, size_t /*bytes*/) const {}

  // The rest is called under the lock.

  virtual void* create(size_t capacity) = 0;
  virtual void retire(Block block) { spare_[block.capacity].push_back(block.data); }

  void drop_spares(c10::DeleterFnPtr destroy) {
    for (const auto& [capacity, blocks] : spare_) {
      for (void* data : blocks) {
        destroy(data);
      }
    }
    spare_.clear();
  }

 private:
  void* take(size_t capacity) {
    const std::scoped_lock lock(mutex_);
    void* data = nullptr;
    if (std::vector<void*>& spare = spare_[capacity]; spare.empty()) {
      data = create(capacity);
    } else {
      data = spare.back();
      spare.pop_back();
    }
    in_use_[data] = capacity;
    return data;
  }

  void give_back(void* data) {
    const std::scoped_lock lock(mutex_);
    if (const auto entry = in_use_.extract(data)) {
      c10::profiledCPUMemoryReporter().Delete(data);
      retire({data, entry.mapped()});
    } else {
      c10::GetDefaultCPUAllocator()->raw_deallocate(data);
    }
  }

  static inline Pool* installed = nullptr;

  std::mutex mutex_;
  std::map<void*, size_t> in_use_;
  std::map<size_t, std::vector<void*>> spare_;
};

}  // namespace normops::testing
