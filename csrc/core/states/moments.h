// GroupNorm's state: count, mean and the sum of squared deviations.
#pragma once

#include "core/lanes.h"

namespace normops {

template <class S>
struct Moments {
  S count, mean, m2;

  // From the sums of (x - pivot) and of its square. Accurate when the pivot is near the mean.
  static NORMOPS_INLINE Moments around(S pivot, S count, S sum, S squares) {
    const S shift = sum / count;
    return {count, pivot + shift, larger(S{}, squares - sum * shift)};
  }

  NORMOPS_INLINE S variance() const { return m2 / count; }
};

template <class S>
NORMOPS_INLINE Moments<S> merge(Moments<S> a, Moments<S> b) {
  const S count = a.count + b.count;
  const S delta = b.mean - a.mean;
  const S shift = delta * (b.count / count);
  return {count, a.mean + shift, a.m2 + b.m2 + delta * shift * a.count};
}

// NaN for a variance that overflowed, where 0 would pass off zeros as the normalized values.
template <class S>
NORMOPS_INLINE S inverse_deviation(S variance, double eps) {
  return static_cast<S>(1 / square_root(variance + eps)) + variance * S{};
}

}  // namespace normops
