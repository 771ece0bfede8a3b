// Puts the emulated CUDA kernels where the CPU's would be.
#include <cstring>

#include "cpu/dispatch.h"
#include "cuda/entry_points.h"
#include "cuda/runtime.h"

namespace normops {

const cpu::InstructionSet& cpu::instruction_set() {
  static const InstructionSet emulation{"emulated-cuda", &cuda::kKernels};
  return emulation;
}

// Poisoned, so that a partial state that was never written spoils the result.
std::shared_ptr<void> cuda::allocate_scratch(size_t bytes) {
  return {std::memset(new char[bytes], 0x7F, bytes),
          [](void* memory) { delete[] static_cast<char*>(memory); }};
}

}  // namespace normops
