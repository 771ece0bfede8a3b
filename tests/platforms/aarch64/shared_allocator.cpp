#include "shared_allocator.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "../../pools/pool.h"
#include "protocol.h"

namespace normops::aarch64 {
namespace {

constexpr size_t kAlignment = 64;  // PyTorch's

class SharedPool final : public testing::Pool {
 protected:
  size_t capacity_for(size_t bytes) const override {
    return bytes == 0 ? 0 : std::bit_ceil(std::max(bytes, kAlignment));
  }

  void prepare(void* data, size_t bytes) const override {
    std::memset(data, testing::kUnwritten, bytes);
  }

  void* create(size_t capacity) override {
    require(capacity <= kTensorBytes - used_bytes_, "the tensors' memory is full");
    used_bytes_ += capacity;
    return memory_ + used_bytes_ - capacity;
  }

 private:
  char* memory_ = map_tensor_memory(tensor_memory_file());
  size_t used_bytes_ = 0;
};

__attribute__((constructor)) void install() { testing::Pool::install(new SharedPool); }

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
