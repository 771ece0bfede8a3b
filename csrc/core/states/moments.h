// GroupNorm's state: count, mean and biased variance.
#pragma once

#include "core/lanes.h"

namespace normops {

// The mean is kept as a pivot and an offset from it. Rounded to one number, the means of the parts
// of a group far from zero would differ by their rounding errors, and add those to the variance.
template <class S>
struct Moments {
  S count, pivot, offset, variance;

  // From the sums of (x - pivot) and of its square. Accurate when the pivot is near the mean.
  static NORMOPS_INLINE Moments around(S pivot, S count, S sum, S squares) {
    const S offset = sum / count;
    return {count, pivot, offset, larger(S{}, squares / count - offset * offset)};
  }

  NORMOPS_INLINE S mean() const { return pivot + offset; }
};

template <class S>
NORMOPS_INLINE Moments<S> merge(Moments<S> a, Moments<S> b) {
  const S count = a.count + b.count;
  const S share = b.count / count;
  const S delta = (b.pivot - a.pivot) + (b.offset - a.offset);
  const S shift = delta * share;
  // The pivot follows the mean, and the offset keeps what it cannot hold.
  const S pivot = a.pivot + (a.offset + shift);
  return {count, pivot, (a.pivot - pivot) + (a.offset + shift),
          (a.variance + delta * shift) * (1 - share) + b.variance * share};
}

}  // namespace normops
