// AddressSanitizer checks a vector's load or store with its routine for ranges of any size, which
// took a fifth of the tests' time. The linker sends those calls here. An access that is plainly
// valid returns at once, and every other goes on to the sanitizer.
#include <sanitizer/asan_interface.h>

#include <cstddef>
#include <cstdint>

namespace {

// A byte of shadow memory is zero if all 2^scale bytes that it stands for may be used.
struct Shadow {
  size_t scale = 0, offset = 0;

  Shadow() { __asan_get_shadow_mapping(&scale, &offset); }

  bool is_clear(uintptr_t address, size_t bytes) const {
    for (uintptr_t i = address >> scale; i << scale < address + bytes; ++i) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      if (*reinterpret_cast<const char*>(offset + i) != 0) {
        return false;
      }
    }
    return true;
  }
};

// Before the constructors of the checked code.
__attribute__((init_priority(101))) const Shadow shadow;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names
extern "C" {

void __real___asan_loadN(uintptr_t address, size_t bytes);
void __real___asan_storeN(uintptr_t address, size_t bytes);

void __wrap___asan_loadN(uintptr_t address, size_t bytes) {
  if (!shadow.is_clear(address, bytes)) {
    __real___asan_loadN(address, bytes);
  }
}

void __wrap___asan_storeN(uintptr_t address, size_t bytes) {
  if (!shadow.is_clear(address, bytes)) {
    __real___asan_storeN(address, bytes);
  }
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
