#pragma once

#include "core/maps/map.h"
#include "core/states/maximum.h"
#include "core/states/square_sum.h"
#include "core/states/sums.h"

namespace normops {

template <class V, bool kBackward>
struct L2Normalize : MapOp {
  static constexpr bool kReadsGrad = kBackward;
  using State = SquareSum<V>;
  using Factors = NormDivisor<V>;

  NormFloor<ScalarOf<V>> floor;

  // Ordinary values need no scale, so that is tried first.
  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    const State unscaled = sum_squares(slice, io, splat<V>(1));
    const auto is_fine = is_well_scaled<kBackward>(unscaled);
    if (__builtin_expect(slice.all(is_fine), 1)) {
      return unscaled;
    }
    // By field, or GCC would keep both paths' states in memory, and copy them in small pieces.
    const State scaled = rescale(slice, io, is_fine);
    return {scaled.scale, scaled.squares, scaled.dot};
  }

  NORMOPS_KERNEL_CODE Factors finish(State state) const { return norm_divisor(state, floor); }

  template <class Io, class Position>
  NORMOPS_KERNEL_CODE V apply(Factors divisor, const Io& io, Position at) const {
    return kBackward ? divisor.backward(io.source_at(at), io.grad_at(at))
                     : divisor.forward(io.source_at(at));
  }

  template <class Slice, class Io>
  static NORMOPS_KERNEL_CODE State sum_squares(const Slice& slice, const Io& io, V scale) {
    const auto absorb = [&](SumPair<V> sums, auto at) NORMOPS_BODY {
      const V x = io.source_at(at) * of_line(scale, at);
      return SumPair<V>{multiply_add(x, x, sums.first),
                        kBackward ? multiply_add(x, io.grad_at(at), sums.second) : V{}};
    };
    const auto [squares, dot] = slice.reduce(SumPair<V>{}, absorb);
    return {scale, squares, kBackward ? dot : V{}};
  }

  // Lanes that were fine keep their scale of 1: they may be other samples of the batch.
  template <class Slice, class Io, class Mask>
  static NORMOPS_RARE_CODE State rescale(Slice slice, Io io, Mask is_fine) {
    const auto absorb = [&](Peak<V> peak, auto at)
                            NORMOPS_BODY { return merge(peak, {magnitude(io.source_at(at))}); };
    const V scale = unit_scale(slice.reduce(Peak<V>{}, absorb).value);
    return sum_squares(slice, io, is_fine ? splat<V>(1) : scale);
  }
};

}  // namespace normops
