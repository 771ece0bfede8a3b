#include "core/truncated_normal.h"
#include "cuda/entry_points.h"
#include "cuda/pack.cuh"

namespace normops::cuda {
namespace {

template <class T>
NORMOPS_KERNEL_CODE Compute<T> round_to(Compute<T> x) {
  return widen(narrow<T>(x));
}

// Each thread draws a group. They meet in shared memory, because with an offset or in 16 bits the
// groups are not the output's packs.
template <class T>
struct TruncatedNormalKernel {
  using S = Compute<T>;
  static constexpr int kMostThreads = kBlockThreads;
  static constexpr int kLeastBlocks = 4;
  static constexpr int kPack = kPerQuad<T>;
  static constexpr int kGroupSize = Stream<S>::kGroupSize;
  static constexpr int kDrawn = kMostThreads * kGroupSize;
  // Whole packs, with a group to spare for an offset.
  static constexpr int kWritten = (kDrawn - kGroupSize) / kPack * kPack;

  TruncatedNormalArgs args;

  NORMOPS_KERNEL_CODE void run() const {
    const int64_t begin = int64_t{blockIdx.x} * kWritten;
    const int count = static_cast<int>(smaller<int64_t>(kWritten, args.count - begin));
    const auto position = static_cast<uint64_t>(args.offset + begin);
    const int skipped = static_cast<int>(position % kGroupSize);
    const int thread = static_cast<int>(threadIdx.x);

    if (thread * kGroupSize < skipped + count) {
      const Counter counter = Counter{args.counter[0], args.counter[1]}.advanced(
          position / kGroupSize + thread, Stream<S>::kGroupShift);
      reinterpret_cast<Quad*>(shared_memory())[thread] =
          reinterpret<Quad>(draw_group<S>(*args.key, counter));
    }
    __syncthreads();

    if (thread * kPack < count) {
      const S* drawn = reinterpret_cast<const S*>(shared_memory()) + skipped + thread * kPack;
      const S mean = round_to<T>(static_cast<S>(args.mean));
      const S deviation = round_to<T>(static_cast<S>(args.std));
      S values[kPack];
      NORMOPS_UNROLL
      for (int i = 0; i < kPack; ++i) {
        values[i] = round_to<T>(round_to<T>(drawn[i]) * deviation) + mean;
      }
      const auto pack = Pack<T, kPack>::of(values);
      T* output = static_cast<T*>(args.output) + begin;
      if (reinterpret_cast<uintptr_t>(output) % sizeof(Quad) == 0) {
        return pack.store(output, thread * kPack, count);
      }
      // One of several streams in a tensor starts wherever the one before it ends.
      NORMOPS_UNROLL
      for (int i = 0; i < kPack; ++i) {
        if (thread * kPack + i < count) {
          output[thread * kPack + i] = pack[i];
        }
      }
    }
  }
};

}  // namespace

void truncated_normal(const TruncatedNormalArgs& args) {
  with_dtype(args.dtype, [&](auto element) {
    using Kernel = TruncatedNormalKernel<decltype(element)>;
    launch(Kernel{args}, {Regime::Other, divide_up(args.count, Kernel::kWritten), kBlockThreads,
                          kBlockThreads * sizeof(Quad)});
  });
}

}  // namespace normops::cuda
