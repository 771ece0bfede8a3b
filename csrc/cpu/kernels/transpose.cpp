#include "cpu/kernels/transpose.h"

#include <algorithm>

#include "cpu/plan.h"
#include "cpu/simd/transposed.h"
#include "cpu/stages/operands.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

// Both directions move whole vectors, and so reach past the end of a run. Where that would leave
// the tile, a batch of runs goes through this.
template <class T>
using PaddedBatch = T[(kMostTransposed + 2) * kWidth<VectorFor<T>>];

template <class T>
void gather(const Transposition job) {
  using V = VectorFor<T>;
  const int64_t length = job.length;
  const int64_t pitch = job.pitch;
  PaddedBatch<T> padded;
  for (int64_t first = 0; first < job.count; first += kWidth<V>) {
    const T* batch = static_cast<T*>(job.runs) + first * job.stride;
    int64_t stride = job.stride;
    if ((job.count - first - kWidth<V>)*stride < round_up(length, kBlockColumns<T>) - length ||
        job.count - first < kWidth<V>) {
      std::fill_n(padded, (length + 1) * kWidth<V> + kBlockColumns<T>, T{});
      for (int row = 0; row < lanes_for<V>(job.count - first); ++row) {
        std::copy_n(batch + row * stride, length, padded + row * length);
      }
      batch = padded;
      stride = length;
    }
    auto* to = static_cast<Compute<T>*>(job.copy) + first;
    for (int64_t step = 0; step < length; step += kBlockColumns<T>) {
      // A transposition visits memory out of order, and the hardware prefetcher does not follow.
      prefetch<Cache::L1>(batch, kNearElements<T> + step * kWidth<V>, kBlockColumns<T> * kWidth<V>);
      V block[kBlockColumns<T>];
      load_transposed(block, batch + step, stride);
      unrolled<kBlockColumns<T>>([&](int i) NORMOPS_BODY {
        if (step + i < length) {
          store(to + (step + i) * pitch, block[i]);
        }
      });
    }
  }
}

template <class T>
void scatter(const Transposition job) {
  using V = VectorFor<T>;
  const int64_t length = job.length;
  const int64_t pitch = job.pitch;
  const int64_t last_step = (length - 1) / kWidth<V> * kWidth<V>;
  PaddedBatch<T> padded;
  for (int64_t first = 0; first < job.count; first += kWidth<V>) {
    T* const target = static_cast<T*>(job.runs) + first * job.stride;
    const bool has_room = (job.count - first - kWidth<V>)*length >= last_step + kWidth<V> - length;
    T* batch = has_room ? target : padded;
    const auto* from = static_cast<const Compute<T>*>(job.copy) + first;
    // The last elements go first, so that what a vector writes past its run is overwritten.
    for (int64_t step = last_step; step >= 0; step -= kWidth<V>) {
      V square[kWidth<V>];
      unrolled<kWidth<V>>([&](int i) NORMOPS_BODY {
        square[i] = load(from + std::min(step + i, length - 1) * pitch);
      });
      prefetch<Cache::L2>(target, kNearElements<T> + step * kWidth<V>, kWidth<V> * kWidth<V>);
      transpose(square);
      unrolled<kWidth<V>>([&](int i) NORMOPS_BODY { store(batch + i * length + step, square[i]); });
    }
    if (!has_room) {
      std::copy_n(padded, lanes_for<V>(job.count - first) * length, target);
    }
  }
}

}  // namespace

void gather_runs(const Transposition& runs, DType dtype) {
  with_dtype(dtype, [&](auto element) { gather<decltype(element)>(runs); });
}

void scatter_runs(const Transposition& runs, DType dtype) {
  with_dtype(dtype, [&](auto element) { scatter<decltype(element)>(runs); });
}

}  // namespace normops::cpu::NORMOPS_ISA
