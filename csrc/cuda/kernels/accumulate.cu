#include "core/short_float.h"
#include "cuda/backend.h"
#include "cuda/pack.cuh"

namespace normops::cuda {
namespace {

// A warp's accesses are to adjacent elements, and each thread has several in flight.
template <class T>
struct AccumulateKernel {
  static constexpr int kMostThreads = kBlockThreads;
  static constexpr int kLeastBlocks = 4;
  static constexpr int kSteps = 8;

  AccumulateArgs args;

  NORMOPS_KERNEL_CODE void run() const {
    const int64_t first = int64_t{blockIdx.x} * kSteps * kBlockThreads + threadIdx.x;
    ShortFloat<float> sums[kSteps] = {};
    NORMOPS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (const int64_t i = first + step * kBlockThreads; i < args.count) {
        sums[step] = ShortFloat<float>{args.high[i], args.low[i]}.plus(
            widen(static_cast<const T*>(args.addend.data)[i]));
      }
    }
    NORMOPS_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (const int64_t i = first + step * kBlockThreads; i < args.count) {
        args.high[i] = static_cast<uint16_t>(sums[step].high);
        args.low[i] = static_cast<uint8_t>(sums[step].low);
      }
    }
  }
};

}  // namespace

template <>
void Backend::run(const AccumulateArgs& args) {
  with_dtype(args.addend.dtype, [&](auto element) {
    if constexpr (sizeof(element) <= sizeof(float)) {
      using Kernel = AccumulateKernel<decltype(element)>;
      const int64_t blocks = divide_up(args.count, Kernel::kSteps * kBlockThreads);
      launch(Kernel{args}, {Regime::Other, blocks, kBlockThreads, 0});
    }
  });
}

}  // namespace normops::cuda
