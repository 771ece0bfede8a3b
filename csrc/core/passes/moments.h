// Folding a slice to its mean and variance, over the whole finite range.
#pragma once

#include "core/kernels.h"
#include "core/passes/pass.h"
#include "core/states/moments.h"

namespace normops {

// The mean of a quarter of the elements is within two deviations of the mean of all, whatever the
// data. So sums around it lose about two bits to cancellation at most.
//
// Below a mean square of `least`, the elements are scaled up. With 0, tiny squares may underflow.
template <class V, class Slice>
NORMOPS_KERNEL_CODE auto fold_moments(const Slice& slice, double least) {
  const auto fold_at = [&](const auto& scales) NORMOPS_BODY {
    const auto front = slice.front();
    const auto add = [](Sum<V> sum, Element<V> element, V scale)
                         NORMOPS_BODY { return Sum<V>{multiply_add(element.x, scale, sum.total)}; };
    const auto pivot_of = [&](Sum<V> sum) NORMOPS_BODY {
      return Moments<V>::pivot_near(sum.total / splat<V>(front.length()));
    };
    const auto pivots = slice.each(pivot_of, front.reduce(StartFrom<Sum<V>>{}, add, scales));

    const auto add_around = [](SumPair<V> sums, Element<V> element, V pivot, V scale) NORMOPS_BODY {
      return add_with_square(sums, multiply_add(element.x, scale, -pivot));
    };
    const auto summarize = [&](V pivot, V scale, SumPair<V> sums) NORMOPS_BODY {
      return Moments<V>::around(pivot, scale, splat<V>(slice.length()), sums);
    };
    return slice.each(summarize, pivots, scales,
                      slice.reduce(StartFrom<SumPair<V>>{}, add_around, pivots, scales));
  };
  return fold_in_range<V>(
      slice, fold_at, [&](Moments<V> state) NORMOPS_BODY { return state.is_well_scaled(least); });
}

// The same about zero, with the mean square as the variance.
template <class V, class Slice>
NORMOPS_KERNEL_CODE auto fold_mean_square(const Slice& slice, double least) {
  const auto fold_at = [&](const auto& scales) NORMOPS_BODY {
    const auto add = [](Sum<V> sum, Element<V> element, V scale) NORMOPS_BODY {
      const V x = element.x * scale;
      return Sum<V>{multiply_add(x, x, sum.total)};
    };
    const auto summarize = [&](V scale, Sum<V> squares) NORMOPS_BODY {
      const V count = splat<V>(slice.length());
      return Moments<V>{count, V{}, V{}, squares.total / count, scale};
    };
    return slice.each(summarize, scales, slice.reduce(StartFrom<Sum<V>>{}, add, scales));
  };
  return fold_in_range<V>(
      slice, fold_at, [&](Moments<V> state) NORMOPS_BODY { return state.is_well_scaled(least); });
}

template <class V>
struct Variance : Pass {
  static constexpr bool kWrites = false;
  using State = Moments<V>;

  VarianceArgs args;

  template <class Slice>
  NORMOPS_KERNEL_CODE auto fold(const Slice& slice) const {
    return fold_moments<V>(slice, kLeastAccurateSquare);
  }

  template <class Lines>
  NORMOPS_KERNEL_CODE void emit(State state, const Lines& lines) const {
    const V unscale = unit_scale(state.scale);
    const V variance = state.variance * splat<V>(args.factor);
    lines.store(args.spread, (args.root ? square_root(variance) : variance * unscale) * unscale);
    lines.store(args.mean, state.mean() * unscale);
  }
};

// With d an element's deviation, the variance's derivative is 2 d / freedom, and the standard
// deviation's is d / (freedom std).
template <class V>
struct VarianceBackward : Pass {
  using S = ScalarOf<V>;
  using State = Moments<V>;
  struct Factors {
    V scale, pivot, offset;
    WideFactor<V> slope;
    V from_mean;
  };

  Input<Role::PerLine> grad_spread, grad_mean;
  bool root;
  S share, spread_share;

  explicit VarianceBackward(const VarianceBackwardArgs& args)
      : grad_spread(args.grad_spread), grad_mean(args.grad_mean), root(args.root) {
    const auto count = static_cast<double>(args.problem.geometry.line_elements());
    share = static_cast<S>(1 / count);
    spread_share = static_cast<S>(root ? 1 / std::sqrt(count * args.freedom) : 2 / args.freedom);
  }

  template <class Slice>
  NORMOPS_KERNEL_CODE auto fold(const Slice& slice) const {
    return fold_moments<V>(slice, kLeastAccurateSquare);
  }

  template <class Lines>
  NORMOPS_KERNEL_CODE Factors finish(State state, const Lines& lines) const {
    const V grad = lines.load(grad_spread, 0);
    // Where the standard deviation is 0, so is its gradient, as in PyTorch.
    const V inverse = state.variance == V{} ? V{} : 1 / square_root(state.variance);
    const WideFactor<V> slope = root ? WideFactor<V>{inverse * spread_share, grad}
                                     : WideFactor<V>{grad * spread_share, unit_scale(state.scale)};
    return {state.scale, state.pivot, state.offset, slope, lines.load(grad_mean, 0) * share};
  }

  template <class Slice, class LineFactors>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const LineFactors& factors) const {
    const auto formula = [](Element<V> element, Factors line) NORMOPS_BODY {
      const V deviation = multiply_add(element.x, line.scale, -line.pivot) - line.offset;
      return multiply_add(deviation * line.slope.first, line.slope.second, line.from_mean);
    };
    slice.write(formula, factors);
  }
};

}  // namespace normops
