// Short contiguous rows for a ReduceOp, with a row in each lane. It reads them only once, so they
// are transposed on the way into its fold, and never stored.
#pragma once

#include "cpu/walk/batch.h"

namespace normops::cpu::NORMOPS_ISA {

// One element of each row, which is both a position and what lies there.
template <class V>
struct HeldColumn {
  V elements;
  int64_t step;
};

struct HeldBuffers {
  template <class V>
  static NORMOPS_INLINE V source_at(HeldColumn<V> at) {
    return at.elements;
  }
};

// A vector's worth of rows. kTiny is their length if with_tiny_length accepts that, or else 0.
template <class T, int kTiny>
struct TransposedRows {
  using V = VectorFor<T>;
  static constexpr int64_t first_row = 0;  // NOLINT(readability-identifier-naming): as in a slice

  const T* elements;
  int64_t length;

  static NORMOPS_INLINE bool all(IndexOf<V> condition) { return all_lanes(condition); }

  // Spreading a number from memory takes no arithmetic, unlike spreading it from a register.
  static NORMOPS_INLINE IndexOf<V> row_at(HeldColumn<V> at) {
    return IndexOf<V>{} + kNumbers[at.step];
  }

  // Reads up to a block past the last row.
  template <class State, class Absorb>
  NORMOPS_INLINE State reduce(State state, const Absorb& absorb) const {
    if constexpr (kTiny > 0) {
      V columns[kTiny];
      prefetch_lines<Cache::L1>(elements, kAhead, kTiny * kWidth<V>);
      load_deinterleaved(columns, elements);
      unrolled<kTiny>([&](int i)
                          NORMOPS_BODY { state = absorb(state, HeldColumn<V>{columns[i], i}); });
    } else {
      const auto absorb_block = [&](int64_t first, int64_t count) NORMOPS_BODY {
        V columns[kBlock];
        prefetch_lines<Cache::L1>(elements, kAhead + first * kWidth<V>, kBlock * kWidth<V>);
        load_transposed(columns, elements + first, length);
#pragma GCC unroll 8
        for (int i = 0; i < kBlock; ++i) {
          if (i == count) {
            break;
          }
          state = absorb(state, HeldColumn<V>{columns[i], first + i});
        }
      };
      int64_t first = 0;
#pragma GCC unroll 1
      for (; first + kBlock <= length; first += kBlock) {
        absorb_block(first, kBlock);
      }
      if (const int left = length & (kBlock - 1); left != 0) {
        absorb_block(first, left);
      }
    }
    return state;
  }

 private:
  static constexpr int kBlock = kBlockColumns<T>;
  static constexpr int64_t kAhead = 4096 / sizeof(T);
  static constexpr auto kNumbers = [] {
    std::array<IndexLane<V>, kShortSample> numbers{};
    for (int i = 0; i < kShortSample; ++i) {
      numbers[i] = i;
    }
    return numbers;
  }();
};

template <int kTiny, class Op, class T>
__attribute__((noinline)) void reduce_transposed_strips(int64_t begin, int64_t end, int64_t length,
                                                        const T* source, const Op op) {
  constexpr int kLanes = kWidth<VectorFor<T>>;
  for (int64_t row = begin * kLanes; row < end * kLanes; row += kLanes) {
    run_whole(op, TransposedRows<T, kTiny>{source + row * length, length}, HeldBuffers{},
              Slots{row, 1, kLanes});
  }
}

// Returns how many rows it took. The last few are left, since it would read past them.
template <class Op, class T>
int64_t reduce_transposed_rows(const Geometry geometry, const T* source, const Op& op) {
  using V = VectorFor<T>;
  const int64_t length = geometry.reduced;
  const int64_t strip_elements = length * kWidth<V>;
  const auto strips = larger<int64_t>(0, geometry.elements() - kBlockColumns<T>) / strip_elements;
  parallel_for(strips, strip_elements, [&](int64_t begin, int64_t end) {
    const auto reduce_tiny = [&](auto tiny) {
      reduce_transposed_strips<tiny.value>(begin, end, tiny.value, source, op);
    };
    if (!with_tiny_length<V>(length, reduce_tiny)) {
      reduce_transposed_strips<0>(begin, end, length, source, op);
    }
  });
  return strips * kWidth<V>;
}

}  // namespace normops::cpu::NORMOPS_ISA
