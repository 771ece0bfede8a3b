// Softmax's state: the maximum, and the sum of exp(x - maximum).
#pragma once

#include "core/elementary.h"

namespace normops {

// The sum is kept less the maximum's own term, 1. Beside it, terms below 6e-8 would be rounded
// away one at a time, and a confident log_softmax consists of nothing else.
template <class V>
struct ExpSum {
  V maximum, rest;

  NORMOPS_INLINE V sum() const { return rest + splat<V>(1); }
  NORMOPS_INLINE V log_sum() const { return log_one_plus(rest); }
};

// What to subtract before exp. Part of a row may be all -inf, and must add 0 rather than NaN.
template <class V>
NORMOPS_INLINE V finite_shift(V maximum) {
  return maximum == splat<V>(-INFINITY) ? V{} : maximum;
}

template <class V>
NORMOPS_INLINE ExpSum<V> merge(ExpSum<V> a, ExpSum<V> b) {
  const auto b_leads = b.maximum > a.maximum;
  const ExpSum<V> leader{b_leads ? b.maximum : a.maximum, b_leads ? b.rest : a.rest};
  const ExpSum<V> other{b_leads ? a.maximum : b.maximum, b_leads ? a.rest : b.rest};
  const V weight = exp_nonpositive(other.maximum - finite_shift(leader.maximum));
  return {leader.maximum, multiply_add(other.sum(), weight, leader.rest)};
}

// For the backward pass. An output y that was rounded to 16 bits no longer sums to 1, and dividing
// sum(y * grad) by what it does sum to keeps the gradient within 2 ulp. Every y of a long float16
// row may have underflowed to 0.
template <class V>
NORMOPS_INLINE V renormalized(V dot, V total) {
  return total == V{} ? dot : dot / total;
}

}  // namespace normops
