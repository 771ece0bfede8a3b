// L2 normalization's state: a sum of squares that neither overflows nor underflows.
#pragma once

#include "core/lanes.h"

namespace normops {

template <class V>
struct SquareSum {
  V scale;    // a power of two, so that scaling is exact
  V squares;  // the sum of (x * scale)^2
  V dot;      // the sum of x * scale * grad; backward only
};

// Whether unscaled sums lost nothing to overflow or underflow, and have room left to be merged.
template <bool kWithDot, class V>
NORMOPS_INLINE auto is_well_scaled(SquareSum<V> sums) {
  const V squares = larger(splat<V>(0x1p-40), smaller(splat<V>(0x1p40), sums.squares));
  if constexpr (kWithDot) {
    const V dot = larger(splat<V>(0x1p-100), smaller(splat<V>(0x1p80), magnitude(sums.dot)));
    return squares == sums.squares && dot == magnitude(sums.dot);
  } else {
    return squares == sums.squares;
  }
}

// The power of two that brings `x` into [1, 2), or as near as a normal number can.
template <class V>
NORMOPS_INLINE V unit_scale(V x) {
  using F = Format<V>;
  const V lowest = splat<V>(kIsFloat32<V> ? 0x1p-126 : 0x1p-1022);
  const V highest = splat<V>(kIsFloat32<V> ? 0x1p126 : 0x1p1022);
  const V bounded = larger(smaller(x, highest), lowest);
  return reinterpret<V>(2 * F::kOne - (to_bits(bounded) & F::kExponent));
}

template <class V>
NORMOPS_INLINE SquareSum<V> merge(SquareSum<V> a, SquareSum<V> b) {
  // The same bits as below, which would take longer than a slice of a column does.
  if constexpr (!std::is_floating_point_v<V>) {
    if (__builtin_expect(Lanes<V>::all(a.scale == b.scale), 1)) {
      return {a.scale, a.squares + b.squares, a.dot + b.dot};
    }
  }
  const V scale = smaller(a.scale, b.scale);
  const V ratio_a = scale * unit_scale(a.scale);
  const V ratio_b = scale * unit_scale(b.scale);
  return {scale, a.squares * ratio_a * ratio_a + b.squares * ratio_b * ratio_b,
          a.dot * ratio_a + b.dot * ratio_b};
}

// A factor in two parts, since the reciprocal of a finite norm need not be a finite number.
template <class V>
struct WideFactor {
  V first, second;

  NORMOPS_INLINE V times(V x) const { return x * first * second; }
};

// The lower bound on the divisor. It comes as a double, and may lie outside the range of S.
template <class S>
struct NormFloor {
  WideFactor<S> value{}, reciprocal{};  // both zero unless eps is positive

  explicit NormFloor(double eps) {
    if (eps > 0) {
      const double bounded =
          kIsFloat32<S> ? larger(smaller(eps, 0x1p250), 0x1p-250) : smaller(eps, 0x1p1023);
      const double power = std::ldexp(1.0, std::ilogb(bounded) / 2);
      value = {static_cast<S>(power), static_cast<S>(bounded / power)};
      reciprocal = {static_cast<S>(1 / power), static_cast<S>(power / bounded)};
    }
  }
};

template <class V>
struct NormDivisor {
  WideFactor<V> reciprocal;  // 1 / max(norm, eps), or 0 where both are 0
  V projection;              // the dot product of output and grad; 0 where the divisor is eps

  NORMOPS_INLINE V forward(V x) const { return reciprocal.times(x); }
  NORMOPS_INLINE V backward(V x, V grad) const {
    // The smaller factor goes first, or a gradient could overflow on the way.
    return multiply_add(forward(x), -projection, grad) *
           smaller(reciprocal.first, reciprocal.second) *
           larger(reciprocal.first, reciprocal.second);
  }
};

template <class V>
NORMOPS_INLINE NormDivisor<V> norm_divisor(SquareSum<V> state,
                                           const NormFloor<ScalarOf<V>>& floor) {
  const V one = splat<V>(1);
  const V root = square_root(state.squares);
  const V inverse = one / root;
  // Any norm but 0 is far above the least threshold once scaled.
  const V threshold =
      larger(state.scale * floor.value.first * floor.value.second, splat<V>(0x1p-100));
  const auto floored = root < threshold;
  // A scale that shrinks comes last, or small elements would underflow on the way.
  const auto shrinks = state.scale < one;
  const V first = shrinks ? inverse : state.scale;
  const V second = shrinks ? state.scale : inverse;
  return {{floored ? splat<V>(floor.reciprocal.first) : first,
           floored ? splat<V>(floor.reciprocal.second) : second},
          floored ? V{} : state.dot * inverse};
}

}  // namespace normops
