// Short contiguous rows for a ReduceOp. It reads them only once, so they are transposed on the way
// into its fold and never stored, which is 1.5 times as fast as a Batch.
#pragma once

#include "cpu/walk/held_columns.h"

namespace normops::cpu::NORMOPS_ISA {

// A vector's worth of rows.
template <class T>
struct TransposedRows : HeldSlice<VectorFor<T>> {
  using V = VectorFor<T>;

  const T* elements;
  int64_t length;

  // Reads up to a block past the last row.
  template <class State, class Absorb>
  NORMOPS_INLINE State reduce(State state, const Absorb& absorb) const {
    constexpr int kBlock = kBlockColumns<T>;
    const auto absorb_block = [&](int64_t first, int64_t count) NORMOPS_BODY {
      V columns[kBlock];
      prefetch_strip(elements, first, kBlock);
      load_transposed(columns, elements + first, length);
#pragma GCC unroll 8
      for (int i = 0; i < kBlock; ++i) {
        if (i == count) {
          break;
        }
        state = absorb(state, HeldColumn<V>{columns[i], {}, first + i});
      }
    };
    int64_t first = 0;
#pragma GCC unroll 1
    for (; first + kBlock <= length; first += kBlock) {
      absorb_block(first, kBlock);
    }
    if (const int64_t left = length & (kBlock - 1); left != 0) {
      absorb_block(first, left);
    }
    return state;
  }
};

template <class Op, class T>
__attribute__((noinline)) void reduce_transposed_strips(int64_t begin, int64_t end, int64_t length,
                                                        const T* source, const Op op) {
  using V = VectorFor<T>;
  for (int64_t row = begin * kWidth<V>; row < end * kWidth<V>; row += kWidth<V>) {
    run_whole(op, TransposedRows<T>{{}, source + row * length, length}, HeldBuffers<Buffers<T>>{},
              Slots{row, 1, kWidth<V>});
  }
}

// Returns how many rows it took. The last few are left, since it would read past them.
template <class Op, class T>
int64_t reduce_transposed_rows(const Geometry geometry, const T* source, const Op& op) {
  constexpr int kLanes = kWidth<VectorFor<T>>;
  const int64_t length = geometry.reduced;
  const auto strips =
      larger<int64_t>(0, geometry.elements() - kBlockColumns<T>) / (length * kLanes);
  parallel_for(strips, length * kLanes, [&](int64_t begin, int64_t end) {
    reduce_transposed_strips(begin, end, length, source, op);
  });
  return strips * kLanes;
}

}  // namespace normops::cpu::NORMOPS_ISA
