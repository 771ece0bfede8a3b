// Moving a tile between global and shared memory, 16 bytes at a time.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/pack.cuh"

namespace normops::cuda {

// The tile is `runs` contiguous runs of `length` elements.
template <int kPack>
struct TileCopy {
  int64_t begin, stride;  // in global memory
  int top, pitch;         // in shared memory, where each run keeps its offset within a pack
  int runs, length;
  SmallDivisor across;  // threads to a run

  // Must be followed by `finish_copies`.
  template <class T>
  NORMOPS_KERNEL_CODE void load(T* tile, const Source<T>& source) const {
    const auto copy_pack = [&](int64_t index, int place) {
      NORMOPS_UNROLL
      for (int i = 0; i < kPack; i += kPerQuad<T>) {
        start_copy(tile + place + i, source.data + index + i);
      }
    };
    if (source.has_quads(begin - top, top + (runs - 1) * stride + length + kPack - 1)) {
      return for_each_pack(
          [&](int64_t run, int place, int start) { copy_pack(run + start, place); });
    }
    for_each_pack([&](int64_t run, int place, int start) {
      if (source.has_quads(run + start, kPack)) {
        copy_pack(run + start, place);
      } else {
        Pack<T, kPack>::template load<false>(source, run + start).store_shared(tile + place);
      }
    });
  }

  template <class T>
  NORMOPS_KERNEL_CODE void store(T* result, const T* tile) const {
    for_each_pack([&](int64_t run, int place, int start) {
      Pack<T, kPack>::load_shared(tile + place).store(result + run, start, length);
    });
  }

  // Calls visit(run, place, start) for this thread's packs, with the index of the run in global
  // memory, that of the pack in the tile, and where the pack starts within its run.
  template <class Visit>
  NORMOPS_KERNEL_CODE void for_each_pack(const Visit& visit) const {
    const int thread = static_cast<int>(threadIdx.x);
    if (runs == 1) {
#pragma unroll 1
      for (int place = thread * kPack; place < top + length; place += kBlockThreads * kPack) {
        visit(begin, place, place - top);
      }
      return;
    }
    // A thread keeps to the same packs of every so many runs.
    const int down = across.quotient(kBlockThreads);
    const int first_run = across.quotient(thread);
    const int end = first_run < down ? top + runs * pitch : 0;
    const int last_column = length + (pitch % kPack == 0 ? top : kPack - 1) - 1;
#pragma unroll 1
    for (int column = (thread - first_run * across.value) * kPack; column <= last_column;
         column += across.value * kPack) {
      int64_t run = begin + first_run * stride;
#pragma unroll 1
      for (int place = top + first_run * pitch; place < end; place += down * pitch) {
        const int start = column - (place & (kPack - 1));
        if (start < length) {
          visit(run, place + start, start);
        }
        run += down * stride;
      }
    }
  }
};

}  // namespace normops::cuda
