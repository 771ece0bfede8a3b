// Strips of short rows, a row in each lane, that hand an op their elements instead of an address.
#pragma once

#include "cpu/walk/batch.h"

namespace normops::cpu::NORMOPS_ISA {

// For a later strip, as many bytes as `count` columns of this one have, from column `first` on.
template <class T>
NORMOPS_INLINE void prefetch_strip(const T* strip, int64_t first, int64_t count) {
  constexpr int64_t kAhead = 4096 / sizeof(T);  // a quarter of this lost 25% in main memory
  constexpr int kLanes = kWidth<VectorFor<T>>;
  prefetch_lines<Cache::L1>(strip, kAhead + first * kLanes, count * kLanes);
}

// One element of each row. It is both a position and what lies there.
template <class V>
struct HeldColumn {
  V source, grad;
  int64_t step;
};

template <class Io>
struct HeldBuffers : Io {
  using V = typename Io::V;

  static NORMOPS_INLINE V source_at(HeldColumn<V> at) { return at.source; }
  static NORMOPS_INLINE V grad_at(HeldColumn<V> at) { return at.grad; }
  static NORMOPS_INLINE void begin_slow_step(HeldColumn<V> /*at*/) {}
  static NORMOPS_INLINE void prefetch_result(HeldColumn<V> /*at*/) {}
};

// What the slices of such columns have in common.
template <class V>
struct HeldSlice {
  static constexpr int64_t first_row = 0;  // NOLINT(readability-identifier-naming): as in a slice

  static NORMOPS_INLINE bool all(IndexOf<V> condition) { return all_lanes(condition); }

  // Spreading a number from memory takes no arithmetic, unlike spreading it from a register.
  static NORMOPS_INLINE IndexOf<V> row_at(HeldColumn<V> at) {
    return IndexOf<V>{} + kNumbers[at.step];
  }

 private:
  static constexpr auto kNumbers = [] {
    std::array<IndexLane<V>, kShortSample> numbers{};
    for (int i = 0; i < kShortSample; ++i) {
      numbers[i] = i;
    }
    return numbers;
  }();
};

}  // namespace normops::cpu::NORMOPS_ISA
