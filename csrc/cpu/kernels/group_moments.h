// The moments of each group in one of GroupNorm's chunks.
//
// Squares are summed around a pivot, which the first few elements suggest. It is zero where that
// will do, which saves a subtraction. If it proves too far off, a second try has the true mean.
#pragma once

#include "core/maps/group_norm.h"
#include "core/states/moments.h"
#include "cpu/kernels/channel_arrays.h"
#include "cpu/kernels/group_slices.h"
#include "cpu/kernels/row_sums.h"

namespace normops::cpu::NORMOPS_ISA {

// Whether the variance lost at most two bits to cancellation, given the sum that was rounded.
template <class Total>
NORMOPS_INLINE auto is_accurate(const Moments<Total>& moments, Total squares) {
  return squares < INFINITY && squares <= 4 * moments.count * moments.variance;
}

// The same for the first few elements' sums around zero, with a margin: the mean is within 1.4
// deviations, where 1.7 would do.
template <class Total>
NORMOPS_INLINE auto suggests_zero(SumPair<Total> sums, Total count) {
  return 3 * sums.first * sums.first < 2 * count * sums.second;
}

// For groups that lie one after another.
template <class T>
class RowMoments {
  using S = Compute<T>;
  using V = Vector<S>;

 public:
  explicit RowMoments(const T* input) : io_{input, nullptr, nullptr} {}

  void measure(int64_t offset, int64_t length, int64_t count, Moments<double>* groups) const {
    for_each_row_batch<V>(offset, length, length, count, RowBatch<V>::kMostLines,
                          [&](const RowBatch<V> batch, int64_t first)
                              NORMOPS_BODY { measure_batch(batch, groups + first); });
  }

 private:
  static constexpr int64_t kSliceElements = RowSums<T>::kMostElements;
  // Their mean is typically a quarter of a deviation off.
  static constexpr int64_t kPivotElements = 16;

  NORMOPS_INLINE V choose_pivots(const RowBatch<V> batch) const {
    const RowBatch<V> leading = batch.part(0, kPivotElements);
    const V count = splat<V>(leading.length);
    const SumPair<V> sums = sums_around(V{}, leading, io_);
    return suggests_zero(sums, count) ? V{} : sums.first / count;
  }

  NORMOPS_INLINE void measure_batch(const RowBatch<V> batch, Moments<double>* groups) const {
    constexpr int kLines = RowBatch<V>::kMostLines;
    constexpr int kLanes = kWidth<Doubles>;
    V pivots = choose_pivots(batch);
    for (int attempt = 0; attempt < 2; ++attempt) {
      SumPair<Doubles> totals[kLines / kLanes]{};
      for (int64_t begin = 0; begin < batch.length; begin += kSliceElements) {
        const auto sums = sum_slice(pivots, batch, begin);
        unrolled<kLines / kLanes>([&](int part) NORMOPS_BODY {
          totals[part] =
              merge(totals[part], {doubles_of(sums.first, part), doubles_of(sums.second, part)});
        });
      }
      bool accurate = true;
      unrolled<kLines / kLanes>([&](int part) NORMOPS_BODY {
        const auto [sum, squares] = totals[part];
        const auto moments = Moments<Doubles>::around(doubles_of(pivots, part),
                                                      splat<Doubles>(batch.length), sum, squares);
        unrolled<kLanes>([&](int lane) NORMOPS_BODY {
          if (part * kLanes + lane < batch.lines) {
            groups[part * kLanes + lane] = lane_of(moments, lane);
          }
        });
        const auto kept = is_accurate(moments, squares);
        if (!all_lanes(kept)) {
          accurate = false;
          for (int lane = 0; lane < kLanes; ++lane) {
            if (kept[lane] == 0) {
              pivots[part * kLanes + lane] = static_cast<S>(moments.mean()[lane]);
            }
          }
        }
      });
      if (accurate) {
        return;
      }
    }
  }

  // Inside the loops above, GCC keeps a running sum on the stack, and the pass takes twice as long.
  __attribute__((noinline)) SumPair<V> sum_slice(V pivots, const RowBatch<V>& batch,
                                                 int64_t begin) const {
    const RowBatch<V> slice = batch.part(begin, kSliceElements);
    const auto sum_lines = [&, input = io_.source](const auto& pivot_of) NORMOPS_BODY {
      return slice.merge_lines([&](int line) NORMOPS_BODY {
        return RowSums<T>::around(pivot_of(line), input + slice.row(line).offset, slice.length);
      });
    };
    if (all_lanes(pivots == 0)) {
      return sum_lines([](int /*line*/) NORMOPS_BODY { return V{}; });
    }
    return sum_lines([&](int line) NORMOPS_BODY { return spread_lane<V>(pivots, line); });
  }

  Buffers<T> io_;
};

// For channels that are last. Each has a pivot of its own.
template <class T>
class InterleavedMoments {
  using S = Compute<T>;
  using V = Vector<S>;

 public:
  InterleavedMoments(const T* input, const GroupSlices<T>& slices, int64_t channels,
                     int64_t group_channels)
      : input_(input),
        slices_(slices),
        channels_(channels),
        group_channels_(group_channels),
        scratch_(3 * channels * sizeof(S)),
        sums_(scratch_.as<S>()),
        squares_(sums_ + channels),
        pivots_(squares_ + channels) {}

  void measure(const GroupChunk& chunk, Moments<double>* groups) const {
    const GroupChunk leading = chunk.with_pixels(0, smaller(chunk.pixels, kColumnRows));
    std::fill_n(sums_, 3 * channels_, S{});
    add_sums</*kHasPivots=*/false>(leading);
    if (all_groups_suggest_zero(leading.pixels)) {
      add_sums</*kHasPivots=*/false>(
          chunk.with_pixels(leading.pixels, chunk.pixels - leading.pixels));
      if (join_raw_channels(chunk.pixels, groups)) {
        return;
      }
    } else if (measure_around_means(leading.pixels, chunk, groups)) {
      return;
    }
    measure_around_means(chunk.pixels, chunk, groups);
  }

 private:
  template <bool kHasPivots>
  __attribute__((noinline)) void add_sums(const GroupChunk chunk) const {
    const Buffers<T> io{input_, nullptr, nullptr};
    S* sums = sums_;
    S* squares = squares_;
    const S* pivots = pivots_;
    if constexpr (kCanAlternate<T> && !kHasPivots) {
      const Tile tile{chunk.offset, channels_, 0, chunk.pixels, channels_};
      if (should_alternate_channels<V>(tile)) {
        return sum_alternate_channels(tile, input_, sums, squares);
      }
    }
    slices_.for_each_interleaved(chunk, [&](const auto& slice, const auto& channels) NORMOPS_BODY {
      const SumPair<V> around = sums_around(kHasPivots ? channels.read(pivots) : V{}, slice, io);
      channels.add_to(sums, around.first);
      channels.add_to(squares, around.second);
    });
  }

  // The means are those of the pixels that were last summed. Returns whether every group is
  // accurate, as the joins below do.
  bool measure_around_means(int64_t summed_pixels, const GroupChunk& chunk,
                            Moments<double>* groups) const {
    for (int64_t channel = 0; channel < channels_; ++channel) {
      pivots_[channel] += sums_[channel] / static_cast<S>(summed_pixels);
    }
    std::fill_n(sums_, 2 * channels_, S{});
    add_sums</*kHasPivots=*/true>(chunk);
    return join_channels(chunk.pixels, groups);
  }

  NORMOPS_INLINE SumPair<double> group_sums(int64_t first, const S* a, const S* b) const {
    return sum_over_channels<SumPair>(first, group_channels_, [&](const auto& read) NORMOPS_BODY {
      return SumPair<decltype(read(a))>{read(a), read(b)};
    });
  }

  bool all_groups_suggest_zero(int64_t pixels) const {
    const auto count = static_cast<double>(pixels * group_channels_);
    for (int64_t first = 0; first < channels_; first += group_channels_) {
      if (!suggests_zero(group_sums(first, sums_, squares_), count)) {
        return false;
      }
    }
    return true;
  }

  // As join_channels with zero pivots, which would take up to 30% longer on small images.
  bool join_raw_channels(int64_t pixels, Moments<double>* groups) const {
    const auto count = static_cast<double>(pixels * group_channels_);
    bool accurate = true;
    for (int64_t first = 0; first < channels_; first += group_channels_, ++groups) {
      const auto [sum, squares] = group_sums(first, sums_, squares_);
      *groups = Moments<double>::around(0, count, sum, squares);
      accurate = accurate && is_accurate(*groups, squares);
    }
    return accurate;
  }

  // Moves each channel's sums to a pivot that its whole group shares.
  bool join_channels(int64_t pixels, Moments<double>* groups) const {
    const auto size = static_cast<double>(group_channels_);
    const auto count = static_cast<double>(pixels);
    bool accurate = true;
    for (int64_t first = 0; first < channels_; first += group_channels_, ++groups) {
      const auto [pivot_sum, rounded_squares] = group_sums(first, pivots_, squares_);
      const double pivot = pivot_sum / size;
      const auto [sum, added_squares] =
          sum_over_channels<SumPair>(first, group_channels_, [&](const auto& read) NORMOPS_BODY {
            const auto shift = read(pivots_) - pivot;
            const auto moved_sum = read(sums_) + count * shift;
            return SumPair<decltype(read(sums_))>{moved_sum, shift * (read(sums_) + moved_sum)};
          });
      *groups = Moments<double>::around(pivot, count * size, sum, rounded_squares + added_squares);
      accurate = accurate && is_accurate(*groups, rounded_squares);
    }
    return accurate;
  }

  const T* input_;
  const GroupSlices<T>& slices_;
  int64_t channels_, group_channels_;
  Scratch scratch_;
  S* sums_;
  S* squares_;
  S* pivots_;
};

}  // namespace normops::cpu::NORMOPS_ISA
