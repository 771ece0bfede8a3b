// Keeps large tensors' memory for reuse in the sanitized builds. AddressSanitizer would map each
// afresh, and the page faults took a quarter of the tests' time. What it checks stays the same:
// only a tensor's own bytes can be reached, and freed ones are held back for a while.
#include <sanitizer/asan_interface.h>

#include <bit>
#include <cstdlib>
#include <cstring>
#include <deque>

#include "pool.h"

namespace normops::testing {
namespace {

constexpr size_t kLeastBytes = size_t{64} << 10, kMostBytes = size_t{64} << 20;
constexpr size_t kGuardBytes = 4096;  // on both sides
constexpr size_t kHeldBackBytes = size_t{16} << 20;

class GuardedPool final : public Pool {
 protected:
  size_t capacity_for(size_t bytes) const override {
    return bytes < kLeastBytes || bytes > kMostBytes ? 0 : std::bit_ceil(bytes);
  }

  void prepare(void* data, size_t bytes) const override {
    ASAN_UNPOISON_MEMORY_REGION(data, bytes);
    std::memset(data, kUnwritten, bytes);
  }

  void* create(size_t capacity) override {
    auto* block = static_cast<char*>(std::aligned_alloc(kGuardBytes, capacity + 2 * kGuardBytes));
    ASAN_POISON_MEMORY_REGION(block, capacity + 2 * kGuardBytes);
    return block + kGuardBytes;
  }

  void retire(Block block) override {
    ASAN_POISON_MEMORY_REGION(block.data, block.capacity);
    held_back_.push_back(block);
    held_back_bytes_ += block.capacity;
    for (; held_back_bytes_ > kHeldBackBytes && held_back_.size() > 1; held_back_.pop_front()) {
      held_back_bytes_ -= held_back_.front().capacity;
      Pool::retire(held_back_.front());
    }
  }

 private:
  std::deque<Block> held_back_;
  size_t held_back_bytes_ = 0;
};

__attribute__((constructor)) void install() { Pool::install(new GuardedPool); }

}  // namespace
}  // namespace normops::testing
