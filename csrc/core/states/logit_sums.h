// The state of log-probabilities: softmax's, and the sums that entropy and label smoothing take.
//
// A merge must turn the difference of two maxima into one of scaled logits, so the states carry
// their scale.
#pragma once

#include "core/logit_scale.h"

namespace normops {

// A gap whose exponential is 0, as that of -inf is, and whose product with that is 0 too.
template <class V>
NORMOPS_INLINE V finite_gap(V gap) {
  return larger(splat<V>(-1e4), gap);
}

template <class V>
struct LogitSums {
  ExpSum<V> powers;  // of the gaps, with the maximum of the unscaled logits
  V surprise;        // the sum of -gap * exp(gap)
  V rate;

  NORMOPS_INLINE V gap_of(V x) const { return LinearGaps<V>::from(powers.maximum, rate).of(x); }
  NORMOPS_INLINE V top() const { return powers.maximum * rate; }
  NORMOPS_INLINE const LogitSums& plain() const { return *this; }

  // With another part, whose maximum lies `gap` from this one's.
  NORMOPS_INLINE LogitSums with(const LogitSums& lesser, V gap) const {
    const V weight = exp_nonpositive(gap);
    const V sum = lesser.powers.sum();
    const V moved = multiply_add(sum, -finite_gap(gap), lesser.surprise);
    return {{powers.maximum, multiply_add(sum, weight, powers.rest)},
            multiply_add(moved, weight, surprise),
            rate};
  }
};

// With a cap, or for smoothing.
template <class V>
struct GeneralLogitSums {
  LogitSums<V> sums;
  V cap;
  V gaps, weights;  // the sums of weight * gap and of weight, over the classes

  NORMOPS_INLINE V gap_of(V x) const { return cap > V{} ? capped().of(x).value : sums.gap_of(x); }
  NORMOPS_INLINE V top() const {
    return cap > V{} && sums.powers.maximum != splat<V>(-INFINITY) ? capped().top() : sums.top();
  }
  NORMOPS_INLINE const LogitSums<V>& plain() const { return sums; }

  NORMOPS_INLINE GeneralLogitSums with(const GeneralLogitSums& lesser, V gap) const {
    return {sums.with(lesser.sums, gap), cap, multiply_add(lesser.weights, gap, lesser.gaps) + gaps,
            weights + lesser.weights};
  }

 private:
  NORMOPS_INLINE CappedGaps<V> capped() const {
    return CappedGaps<V>::from(sums.powers.maximum, {sums.rate, cap});
  }
};

template <class Mask, class V>
NORMOPS_INLINE LogitSums<V> either(Mask first, LogitSums<V> a, LogitSums<V> b) {
  return {{first ? a.powers.maximum : b.powers.maximum, first ? a.powers.rest : b.powers.rest},
          first ? a.surprise : b.surprise,
          a.rate};
}

template <class Mask, class V>
NORMOPS_INLINE GeneralLogitSums<V> either(Mask first, GeneralLogitSums<V> a,
                                          GeneralLogitSums<V> b) {
  return {either(first, a.sums, b.sums), a.cap, first ? a.gaps : b.gaps,
          first ? a.weights : b.weights};
}

template <class V, class State>
NORMOPS_INLINE State merge_logit_sums(State a, State b) {
  const auto b_leads = b.plain().powers.maximum > a.plain().powers.maximum;
  const State leader = either(b_leads, b, a);
  const State lesser = either(b_leads, a, b);
  const V lower = lesser.plain().powers.maximum;
  // Two infinite maxima have no difference.
  return leader.with(lesser, lower == leader.plain().powers.maximum ? V{} : leader.gap_of(lower));
}

template <class V>
NORMOPS_INLINE LogitSums<V> merge(LogitSums<V> a, LogitSums<V> b) {
  return merge_logit_sums<V>(a, b);
}

template <class V>
NORMOPS_INLINE GeneralLogitSums<V> merge(GeneralLogitSums<V> a, GeneralLogitSums<V> b) {
  return merge_logit_sums<V>(a, b);
}

}  // namespace normops
