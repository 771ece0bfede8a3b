#include "shared_allocator.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "protocol.h"

namespace normops::aarch64 {
namespace {

constexpr size_t kAlignment = 64;  // PyTorch's
// As a float, near the largest. It wipes what an earlier call has computed there.
constexpr int kUnwritten = 0x7F;

class SharedAllocator final : public c10::Allocator {
 public:
  // Never destroyed, since tensors can outlive this library's statics.
  static SharedAllocator& instance() {
    static auto* const allocator = new SharedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) {
      return c10::GetDefaultCPUAllocator()->allocate(0);
    }
    void* data = std::memset(take(std::bit_ceil(std::max(bytes, kAlignment))), kUnwritten, bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, raw_deleter(), c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) { instance().give_back(data); };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  void* take(size_t capacity) {
    const std::scoped_lock lock(mutex_);
    if (std::vector<void*>& spare = spare_[capacity]; !spare.empty()) {
      void* data = spare.back();
      spare.pop_back();
      return data;
    }
    require(capacity <= kTensorBytes - used_bytes_, "the tensors' memory is full");
    void* data = memory_ + used_bytes_;
    used_bytes_ += capacity;
    capacities_[data] = capacity;
    return data;
  }

  void give_back(void* data) {
    if (data != nullptr) {
      c10::profiledCPUMemoryReporter().Delete(data);
      const std::scoped_lock lock(mutex_);
      spare_[capacities_.at(data)].push_back(data);
    }
  }

  std::mutex mutex_;
  char* memory_ = map_tensor_memory(tensor_memory_file());
  size_t used_bytes_ = 0;
  std::map<void*, size_t> capacities_;
  std::map<size_t, std::vector<void*>> spare_;
};

__attribute__((constructor)) void install() {
  c10::SetCPUAllocator(&SharedAllocator::instance(), /*priority=*/1);
}

}  // namespace

int tensor_memory_file() {
  static const int file = [] {
    const int created = memfd_create("tensors", MFD_CLOEXEC);
    require(ftruncate(created, kTensorBytes) == 0, "cannot create the tensors' memory");
    return created;
  }();
  return file;
}

}  // namespace normops::aarch64
