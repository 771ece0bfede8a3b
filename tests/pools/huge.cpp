// Keeps tensors of gigabytes for reuse, since their page faults took two thirds of
// their tests' time. It never holds more of them than were in use at once.
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "pool.h"

namespace normops::testing {
namespace {

constexpr size_t kStepBytes = size_t{1} << 30;

class HugePool final : public Pool {
 protected:
  size_t capacity_for(size_t bytes) const override {
    return bytes < kStepBytes ? 0 : (bytes + kStepBytes - 1) / kStepBytes * kStepBytes;
  }

  void prepare(void* data, size_t bytes) const override {
    std::vector<std::jthread> threads;
    for (size_t first = 0; first < bytes; first += kStepBytes) {
      threads.emplace_back([=] {
        std::memset(static_cast<char*>(data) + first, kUnwritten,
                    std::min(kStepBytes, bytes - first));
      });
    }
  }

  void* create(size_t capacity) override {
    drop_spares(c10::free_cpu);
    return c10::alloc_cpu(capacity);
  }
};

__attribute__((constructor)) void install() { Pool::install(new HugePool); }

}  // namespace
}  // namespace normops::testing
