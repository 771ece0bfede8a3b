// The arithmetic that the norms share, once a line's moments are known.
//
// With h the standardized input, g the gradient before the activation, and M elements in a line:
//
//   grad_bias   = sum(g)        grad_weight = sum(g h)
//   grad_input  = (g weight - mean(g weight) - h mean(g h weight)) / deviation
//               + (grad_mean + 2 h deviation grad_variance) / M
//
// So the backward pass takes sums first, and then writes grad_input.
#pragma once

#include "core/kernels.h"
#include "core/passes/moments.h"

namespace normops {

// Beyond these, variance + eps is not used as it stands.
inline constexpr double kLeastPlainVariance = 0x1p-100, kMostPlainVariance = 0x1p100;

template <class S>
struct Epsilon {
  S value;
  WideFactor<S> parts;
  S inverse_root;  // kept far from overflow unless eps is 0
  S most_scale;    // at which eps times its square is still in range
  S least_square;  // for fold_moments. An eps of any usual size hides what underflows.

  explicit Epsilon(double eps)
      : value(static_cast<S>(eps)),
        parts(in_two_parts<S>(eps)),
        inverse_root(
            static_cast<S>(1 / std::sqrt(eps > 0 && kIsFloat32<S> ? larger(eps, 0x1p-200) : eps))),
        most_scale(eps == 0 ? S{INFINITY} : unit_scale(parts.first)),
        least_square(eps >= 0x1p-60 ? 0 : kLeastAccurateSquare) {}

  // Whether a variance that was stored without its scale has overflowed or underflowed.
  NORMOPS_INLINE bool must_measure_again(S variance) const {
    const S total = magnitude(variance + value);
    return total == S{INFINITY} || total < static_cast<S>(kIsFloat32<S> ? 0x1p-126 : 0x1p-1022);
  }
};

// h = (x * scale - mean) * inverse_deviation. The scale is 1 unless the deviation is extreme. It is
// then just enough that the difference cannot overflow, and that the last factor is a normal
// number.
template <class V>
struct Standardizer {
  V scale, mean, inverse_deviation;

  static NORMOPS_INLINE Standardizer of(Moments<V> moments, const Epsilon<ScalarOf<V>>& eps) {
    const V one = splat<V>(1);
    const V total = moments.at_scale(one).variance + eps.value;
    const V extreme = total < splat<V>(kLeastPlainVariance) ? splat<V>(0x1p64) : splat<V>(0x1p-24);
    const auto is_plain = is_between(total, kLeastPlainVariance, kMostPlainVariance);
    const auto is_constant = moments.variance == V{};
    const V scale = is_plain || is_constant ? one : extreme;

    const V inner_scale = smaller(moments.scale, splat<V>(eps.most_scale));
    const V scaled_total = moments.at_scale(inner_scale).variance +
                           (inner_scale * eps.parts.first) * (inner_scale * eps.parts.second);
    const V inverse = (is_plain ? one : inner_scale * unit_scale(extreme)) /
                      square_root(is_plain ? total : scaled_total);
    return {scale, moments.mean() * (scale * unit_scale(moments.scale)),
            is_constant ? splat<V>(eps.inverse_root) : inverse};
  }

  NORMOPS_INLINE V centered(V x) const { return multiply_add(x, scale, -mean); }
  NORMOPS_INLINE V standardized(V x) const { return centered(x) * inverse_deviation; }
  NORMOPS_INLINE V affine(V x, V weight, V bias) const {
    return multiply_add(standardized(x), weight, bias);
  }
};

// `lines` is as in pass.h.
template <class V, class Lines>
NORMOPS_KERNEL_CODE void store_statistics(const Statistics<void>& to, const Lines& lines,
                                          Moments<V> moments) {
  // The mean is summed first, since the pivot alone can lie just beyond the largest number.
  const V unscale = to.scale ? splat<V>(1) : unit_scale(moments.scale);
  lines.store(to.mean, to.offset ? moments.pivot : moments.mean() * unscale);
  lines.store(to.variance, moments.variance * unscale * unscale);
  lines.store(to.scale, moments.scale);
  lines.store(to.offset, moments.offset);
}

template <class V, class Void, class Lines>
NORMOPS_KERNEL_CODE Moments<V> load_statistics(const Statistics<Void>& from, const Lines& lines) {
  return {V{}, lines.load(from.mean, 0), lines.load(from.offset, 0), lines.load(from.variance, 0),
          lines.load(from.scale, 1)};
}

// h would sum to 0 over a group, but for the rounding of the saved mean. Far from zero that shifts
// every h, and through the sum of g h an outlier's gradient would magnify the shift.
template <class V>
struct GradientSums {
  V g, gh, h;

  static NORMOPS_INLINE GradientSums none() { return {-V{}, -V{}, -V{}}; }

  NORMOPS_INLINE GradientSums with(V one_g, V one_h) const {
    return {g + one_g, multiply_add(one_g, one_h, gh), h + one_h};
  }

  // What a channel adds to its group's means. Sums over a whole group could overflow.
  NORMOPS_INLINE GradientSums weighted(V weight, V share) const {
    return {g * share * weight, gh * share * weight, h * share};
  }

  // Of means: mean(g h), without the shift.
  NORMOPS_INLINE V projection() const { return gh - h * g; }

  // What it adds to the gradients of its bias and its weight. The shift grows with the sum of g,
  // and so would outgrow the largest term in a long channel.
  NORMOPS_INLINE SumPair<V> for_parameters(V mean_h) const {
    const V corrected = gh - g * mean_h;
    return {g, is_finite(corrected) ? corrected : gh};
  }
};

template <class V>
NORMOPS_INLINE GradientSums<V> merge(GradientSums<V> a, GradientSums<V> b) {
  return {a.g + b.g, a.gh + b.gh, a.h + b.h};
}

// Given statistics do not move with the input, and do not center it.
template <class V>
NORMOPS_INLINE GradientSums<V> effective_means(const GroupNormBackwardArgs& args,
                                               GradientSums<V> means) {
  return args.statistics_given ? GradientSums<V>{} : means;
}

// What a group adds to its grad_input: (h * slope + offset) * scale.
template <class V>
struct GroupGradient {
  V slope, offset;

  // `share` is 1 / M.
  template <class Lines>
  static NORMOPS_KERNEL_CODE GroupGradient of(const GroupNormBackwardArgs& args, const Lines& lines,
                                              Standardizer<V> group, GradientSums<V> means,
                                              V share) {
    const V unscale = unit_scale(group.scale);
    V slope = -group.inverse_deviation * means.projection();
    V offset = -group.inverse_deviation * means.g;
    if (args.grad_variance) {
      const V per_element = 2 * share * lines.load(args.grad_variance, 0);
      slope += per_element / group.inverse_deviation * unscale * unscale;
    }
    if (args.grad_mean) {
      offset += share * lines.load(args.grad_mean, 0) * unscale;
    }
    return {slope, offset};
  }
};

// The steps for the elements of a line that have the same weight and bias.
template <class V>
struct ChannelNorm {
  Standardizer<V> group;
  V factor, bias;

  static NORMOPS_INLINE ChannelNorm of(Standardizer<V> group, V weight, V bias) {
    return {group, weight * group.inverse_deviation, bias};
  }

  // The activation's input. Folded into the bias, a mean far from zero would cancel.
  NORMOPS_INLINE V affine(V x) const { return multiply_add(group.centered(x), factor, bias); }

  NORMOPS_INLINE V grad_input(V x, V g, GroupGradient<V> terms) const {
    const V from_group = multiply_add(group.standardized(x), terms.slope, terms.offset);
    // Given statistics have no slope, and do not keep h finite.
    return multiply_add(g, factor, terms.slope == V{} ? terms.offset : from_group) * group.scale;
  }
};

}  // namespace normops
