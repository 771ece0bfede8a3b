// The sums of a contiguous run's deviations from a pivot, and of their squares, by lane.
//
// With so little arithmetic, a RowSlice's four chains leave the CPU waiting. These eight, with
// bfloat16 read as even and odd elements, take a fifth less time.
#pragma once

#include "core/states/sums.h"
#include "cpu/walk/buffers.h"

namespace normops::cpu::NORMOPS_ISA {

template <class T>
class RowSums {
  using V = VectorFor<T>;
  static constexpr int kChains = 8;
  static constexpr int64_t kRun = kChains * kWidth<V>;

 public:
  // Each chain is then as long as in a map's slice.
  static constexpr int64_t kMostElements = kMapSteps / 4 * kRun;

  static NORMOPS_INLINE SumPair<V> around(V pivot, const T* row, int64_t length) {
    const int64_t whole = length / kRun * kRun;
    const SumPair<V> runs = whole == 0 ? SumPair<V>{} : sum_runs(pivot, row, whole);
    if (whole == length) {
      return runs;
    }
    const auto absorb = [&](SumPair<V> sums, Position at) NORMOPS_BODY {
      return add_with_square(sums, Buffers<T>::read(row, at) - pivot);
    };
    const RowSlice<V> rest{{}, whole, 0, length - whole, /*prefetches=*/true};
    return merge(runs, rest.reduce_by_lane(SumPair<V>{}, absorb));
  }

 private:
  static NORMOPS_INLINE V load_step(const T* run, int step) {
    if constexpr (kCanAlternate<T>) {
      return load_alternate(run + step / 2 * 2 * kWidth<V>, step % 2 != 0);
    } else {
      return load(run + step * kWidth<V>);
    }
  }

  static NORMOPS_INLINE SumPair<V> sum_runs(V pivot, const T* row, int64_t length) {
    V sum{};
    std::array<Sum<V>, kChains> squares{};
#pragma GCC unroll 1
    for (const T* run = row; run < row + length; run += kRun) {
      prefetch_lines<Cache::L1>(run, kNearElements, kRun);
      const auto deviations = array_of<kChains>([&](int step) NORMOPS_BODY {
        const V deviation = load_step(run, step) - pivot;
        squares[step] = {multiply_add(deviation, deviation, squares[step].total)};
        return Sum<V>{deviation};
      });
      sum += merge_tree<kChains>(deviations.data()).total;
    }
    return {sum, merge_tree<kChains>(squares.data()).total};
  }
};

}  // namespace normops::cpu::NORMOPS_ISA
