// What LayerNorm and RMSNorm add to norm.h. RMSNorm takes the mean to be zero.
#pragma once

#include "core/passes/norm.h"

namespace normops {

// The backward pass's state. Every part of a line has the same standardizer.
template <class V>
struct LineSums {
  Standardizer<V> line;
  GradientSums<V> sums;  // with the gradient times the weight
};

template <class V>
NORMOPS_INLINE LineSums<V> merge(LineSums<V> a, LineSums<V> b) {
  return {a.line, merge(a.sums, b.sums)};
}

// What the parameters' gradients need of a line. The rounding of its mean shifts every h, which a
// sum over many lines would magnify.
template <class V>
struct Recentered {
  Standardizer<V> line;
  V mean_h;

  // Adds an element to the gradients of its bias and its weight.
  NORMOPS_INLINE SumPair<V> add(SumPair<V> sums, V x, V g) const {
    const V h = multiply_add(line.centered(x), line.inverse_deviation, -mean_h);
    return {sums.first + g, multiply_add(g, h, sums.second)};
  }
};

template <class V>
struct LineGradient : Recentered<V> {
  V mean_g, projection;

  // The terms cancel before they are divided, so that a line of one element gets exactly 0.
  NORMOPS_INLINE V grad_input(V x, V g, V weight) const {
    const Standardizer<V>& own = this->line;
    const V from_line = multiply_add(own.standardized(x), projection, mean_g);
    return (g * weight - from_line) * own.inverse_deviation * own.scale;
  }
};

template <class V>
struct LayerNormMath {
  using S = ScalarOf<V>;

  Epsilon<S> eps;
  bool is_centered;
  S share;  // of an element in its line

  template <class Args>
  explicit LayerNormMath(const Args& args)
      : eps(args.norm.eps),
        is_centered(args.is_centered),
        share(static_cast<S>(1 / static_cast<double>(args.problem.geometry.reduced))) {}

  template <class Slice>
  NORMOPS_KERNEL_CODE auto moments_of(const Slice& slice) const {
    return is_centered ? fold_moments<V>(slice, eps.least_square)
                       : fold_mean_square<V>(slice, eps.least_square);
  }

  NORMOPS_INLINE Standardizer<V> standardizer_of(Moments<V> moments) const {
    return Standardizer<V>::of(moments, eps);
  }

  NORMOPS_INLINE LineGradient<V> gradient_of(LineSums<V> state) const {
    GradientSums<V> means = state.sums.weighted(splat<V>(1), splat<V>(share));
    if (!is_centered) {
      means.g = means.h = V{};
    }
    return {{state.line, means.h}, means.g, means.projection()};
  }
};

// A backward pass that cannot hold whole lines needs their moments first. This is the call that
// stores them in `values`, which has room for three numbers for each line.
template <class S>
LayerNormArgs measuring(const LayerNormBackwardArgs& args, S* values) {
  const Problem& problem = args.problem;
  const auto field = [&](int64_t index) {
    return Output<Role::PerLine>{values + index * problem.geometry.lines(),
                                 kIsFloat32<S> ? DType::Float32 : DType::Float64};
  };
  return {{problem.geometry, problem.strides, problem.source},
          {{args.norm.eps}, {}, {}},
          args.is_centered,
          {field(0), field(1), field(2)}};
}

}  // namespace normops
