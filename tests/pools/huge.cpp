// Keeps tensors of gigabytes for reuse, since clearing fresh pages for them took two thirds of
// their tests' time. It never holds more of them than were in use at once.
#include <c10/core/impl/alloc_cpu.h>

#include "pool.h"

namespace normops::testing {
namespace {

constexpr size_t kStepBytes = size_t{1} << 30;

class HugePool final : public Pool {
 protected:
  size_t capacity_for(size_t bytes) const override {
    return bytes < kStepBytes ? 0 : (bytes + kStepBytes - 1) / kStepBytes * kStepBytes;
  }

  void* create(size_t capacity) override {
    drop_spares(c10::free_cpu);
    return c10::alloc_cpu(capacity);
  }
};

__attribute__((constructor)) void install() { Pool::install(new HugePool); }

}  // namespace
}  // namespace normops::testing
