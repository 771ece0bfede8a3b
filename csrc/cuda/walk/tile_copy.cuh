// Moving a tile between global and shared memory, 16 bytes at a time.
#pragma once

#include "cuda/pack.cuh"

namespace normops::cuda {

// The tile is `runs` contiguous runs of `length` elements.
template <int kPack>
struct TileCopy {
  int64_t begin, stride;  // in global memory
  int top, pitch;         // in shared memory, where each run keeps its offset within a pack
  int runs, length;

  template <class T>
  NORMOPS_KERNEL_CODE void load(T* tile, const Source<T>& source) const {
    using Loaded = Pack<T, kPack>;
    if (source.has_quads(begin - top, top + (runs - 1) * stride + length + kPack - 1)) {
      // Several loads are in flight before the first is needed.
      constexpr int kBatch = 4;
      for (Cursor next = first_pack(); next.run < runs;) {
        Loaded packs[kBatch];
        int places[kBatch];
        NORMOPS_UNROLL
        for (int i = 0; i < kBatch; ++i, next.advance()) {
          const int start = start_of(next);
          places[i] = next.run < runs && start < length ? top + next.run * pitch + start : -1;
          if (places[i] >= 0) {
            packs[i] = Loaded::template load<true>(source, begin + next.run * stride + start);
          }
        }
        NORMOPS_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (places[i] >= 0) {
            packs[i].store_shared(tile + places[i]);
          }
        }
      }
    } else {
      for_each_pack([&](int run, int start) {
        Loaded::template load<false>(source, begin + run * stride + start)
            .store_shared(tile + top + run * pitch + start);
      });
    }
  }

  template <class T>
  NORMOPS_KERNEL_CODE void store(T* result, const T* tile) const {
    for_each_pack([&](int run, int start) {
      const auto pack = Pack<T, kPack>::load_shared(tile + top + run * pitch + start);
      pack.store(result + begin + run * stride, start, length);
    });
  }

  // Steps through every kBlockThreads-th pack of the tile without dividing.
  struct Cursor {
    int run, pack, run_packs, runs_per_step, packs_per_step;

    NORMOPS_KERNEL_CODE void advance() {
      const bool wraps = pack + packs_per_step >= run_packs;
      pack += packs_per_step - (wraps ? run_packs : 0);
      run += runs_per_step + (wraps ? 1 : 0);
    }
  };

  NORMOPS_KERNEL_CODE Cursor first_pack() const {
    const int lead_in = pitch % kPack == 0 || runs == 1 ? top : kPack - 1;
    const int packs = (lead_in + length + kPack - 1) / kPack;
    const int thread = static_cast<int>(threadIdx.x);
    return {thread / packs, thread % packs, packs, kBlockThreads / packs, kBlockThreads % packs};
  }

  // Where the pack starts within its run.
  NORMOPS_KERNEL_CODE int start_of(const Cursor& at) const {
    return at.pack * kPack - ((top + at.run * pitch) & (kPack - 1));
  }

  template <class Visit>
  NORMOPS_KERNEL_CODE void for_each_pack(const Visit& visit) const {
    for (Cursor next = first_pack(); next.run < runs; next.advance()) {
      if (start_of(next) < length) {
        visit(next.run, start_of(next));
      }
    }
  }
};

}  // namespace normops::cuda
