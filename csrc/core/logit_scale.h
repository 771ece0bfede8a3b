// Logits x become z = cap * tanh(x / cap) / temperature, and only differences of those matter.
// Rounding z itself would cost its digits, so each z - z(peak) is taken from x - peak.
#pragma once

#include "core/states/exp_sum.h"

namespace normops {

template <class V>
struct LogitScale {
  V rate;  // 1 / temperature
  V cap;   // 0 for none
};

// A logit's z - z(peak), and dz/dx over the rate.
template <class V>
struct Gap {
  V value, slope;
};

template <class V>
struct LinearGaps {
  V half_peak, twice_rate;  // in halves, the difference cannot overflow

  static NORMOPS_INLINE LinearGaps from(V peak, V rate) {
    return {finite_shift(peak) * splat<V>(0.5), rate + rate};
  }

  NORMOPS_INLINE V of(V x) const { return multiply_add(x, splat<V>(0.5), -half_peak) * twice_rate; }
};

// tanh(u) = 2 sigmoid(2 u) - 1. With e = exp(2 (x - peak) / cap), and the peak's sigmoid and its
// complement as `upper` and `lower`, the sigmoid at x is upper e / (upper e + lower).
template <class V>
struct CappedGaps {
  V limit;  // beyond which tanh is 1 to far more digits than there are
  V peak, steepness, upper, lower, height;

  static NORMOPS_INLINE CappedGaps from(V peak, LogitScale<V> scale) {
    const V limit = scale.cap * splat<V>(kIsFloat32<V> ? 16 : 32);
    const V bounded = within(limit, peak);
    const V steepness = 2 / scale.cap;
    const V decay = exp_nonpositive(-magnitude(bounded) * steepness);
    const V most = 1 / (decay + 1);
    const V least = decay * most;
    const auto is_low = bounded < V{};
    return {limit,
            bounded,
            steepness,
            is_low ? least : most,
            is_low ? most : least,
            (scale.cap + scale.cap) * scale.rate};
  }

  // A masked class stays so, though tanh would lift it.
  NORMOPS_INLINE Gap<V> of(V x) const {
    const V exponent = (within(limit, x) - peak) * steepness;
    const V power = exp_nonpositive(exponent);
    const V complement = lower * quotient(splat<V>(1), multiply_add(upper, power, lower));
    const V gap = upper * complement * exp_less_one(exponent, power) * height;
    return {x == splat<V>(-INFINITY) ? x : gap, 4 * complement * (1 - complement)};
  }

  // z(peak)
  NORMOPS_INLINE V top() const {
    const V exponent = -magnitude(peak) * steepness;
    const V drop = exp_less_one(exponent, exp_nonpositive(exponent));
    return (peak < V{} ? drop : -drop) / (drop + 2) * height * splat<V>(0.5);
  }

 private:
  static NORMOPS_INLINE V within(V limit, V x) { return smaller(limit, larger(-limit, x)); }
};

// Of one line. Whether it is capped is the same for all lines, and so is given apart.
template <class V>
struct LineGaps {
  LinearGaps<V> linear;
  CappedGaps<V> capped;

  static NORMOPS_INLINE LineGaps from(V peak, LogitScale<V> scale) {
    return {LinearGaps<V>::from(peak, scale.rate), CappedGaps<V>::from(peak, scale)};
  }

  NORMOPS_INLINE Gap<V> of(V x, bool is_capped) const {
    return is_capped ? capped.of(x) : Gap<V>{linear.of(x), splat<V>(1)};
  }
};

}  // namespace normops
