#pragma once

#include "core/maps/map.h"
#include "core/states/exp_sum.h"
#include "core/states/maximum.h"
#include "core/states/sums.h"

namespace normops {

// Both softmaxes first find the maximum. NaN need not survive that: it reaches the sum through exp.
struct ShiftedByMaximum : MapOp {
  static constexpr bool kFoldsSlowly = true;
  static constexpr float kPadding = -INFINITY;

  template <class Slice, class Io, class V = typename Io::V>
  static NORMOPS_KERNEL_CODE V survey(const Slice& slice, const Io& io) {
    const auto absorb = [&](Peak<V> peak, auto at)
                            NORMOPS_BODY { return merge(peak, {io.source_at(at)}); };
    return slice.reduce(Peak<V>::lowest(), absorb).value;
  }
};

template <class V, bool kRough = false>
struct Softmax : ShiftedByMaximum {
  static constexpr bool kHasShortcut = true;
  using State = ExpSum<V>;
  struct Factors {
    V maximum, scale;
  };

  static NORMOPS_KERNEL_CODE V power_of(V gap) {
    if constexpr (kRough) {
      return rough_exp_nonpositive(gap);
    } else {
      return exp_nonpositive(gap);
    }
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    return fold_keeping(slice, io, [](auto /*at*/, V /*power*/) NORMOPS_BODY {});
  }

  template <class Slice, class Io, class Keep>
  NORMOPS_KERNEL_CODE State fold_keeping(const Slice& slice, const Io& io, const Keep& put) const {
    const V maximum = survey(slice, io);
    return {maximum, sum_powers(slice, io, finite_shift(maximum), put) - 1};
  }

  NORMOPS_KERNEL_CODE Factors factors_of_part(Factors line, State part) const {
    return {finite_shift(part.maximum), exp_nonpositive(part.maximum - line.maximum) * line.scale};
  }

  NORMOPS_KERNEL_CODE Factors finish(State state) const { return {state.maximum, 1 / state.sum()}; }

  template <class Io, class Position>
  NORMOPS_KERNEL_CODE V apply(Factors factors, const Io& io, Position at) const {
    return power_of(io.source_at(at) - factors.maximum) * factors.scale;
  }

  // The shortcut keeps the exponentials instead of taking them twice.
  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void map_whole(const Slice& slice, const Io& io) const {
    V powers[Slice::kMostSteps];
    write_kept(slice, io, keep(slice, io, survey(slice, io), powers), powers);
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE V keep(const Slice& slice, const Io& io, V maximum, V* powers) const {
    return keep_with(slice, io, maximum, [&](auto at, V power) NORMOPS_BODY {
      io.prefetch_result(at);
      of_line(powers, at)[at.step] = power;
    });
  }

  template <class Slice, class Io, class Keep>
  NORMOPS_KERNEL_CODE V keep_with(const Slice& slice, const Io& io, V maximum,
                                  const Keep& put) const {
    return 1 / sum_powers(slice, io, maximum, put);
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write_kept(const Slice& slice, const Io& io, V scale,
                                      const V* powers) const {
    io.write_steps(slice, [&](auto at) NORMOPS_BODY {
      return of_line(powers, at)[at.step] * of_line(scale, at);
    });
  }

  template <class Slice, class Io, class Keep>
  static NORMOPS_KERNEL_CODE V sum_powers(const Slice& slice, const Io& io, V shift,
                                          const Keep& put) {
    const auto compute = [&](auto at) NORMOPS_BODY {
      io.begin_slow_step(at);
      return power_of(io.source_at(at) - of_line(shift, at));
    };
    const auto absorb = [&](Sum<V> sum, auto at, V power) NORMOPS_BODY {
      put(at, power);
      return merge(sum, {power});
    };
    // Adding to -0 changes nothing, and so takes no instruction.
    return slice.reduce(Sum<V>{-V{}}, staged(compute, absorb)).total;
  }
};

template <class V>
struct LogSoftmax : ShiftedByMaximum {
  static constexpr bool kSurveys = true;
  using State = ExpSum<V>;
  struct Factors {
    V maximum, log_sum;
  };

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    return fold_surveyed(slice, io, survey(slice, io));
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold_surveyed(const Slice& slice, const Io& io, V maximum) const {
    const V shift = finite_shift(maximum);
    // One sum leaves out the maxima, which would swamp its terms. The other tells their number.
    const auto absorb = [&](SumPair<V> sums, auto at) NORMOPS_BODY {
      io.begin_slow_step(at);
      const V gap = io.source_at(at) - of_line(shift, at);
      const V power = exp_term(gap);
      return SumPair<V>{sums.first + power, add_unless(gap == 0, sums.second, power)};
    };
    const auto [all, others] = slice.reduce(SumPair<V>{}, absorb);
    // Exact while the sums' errors stay below 1/2: up to 2^16 terms, with 64 in each chain.
    const V maxima = (all - others + Format<V>::kRounder) - Format<V>::kRounder;
    return {maximum, (maxima - 1) + others};
  }

  NORMOPS_KERNEL_CODE Factors finish(State state) const { return {state.maximum, state.log_sum()}; }

  template <class Io, class Position>
  NORMOPS_KERNEL_CODE V apply(Factors factors, const Io& io, Position at) const {
    return (io.source_at(at) - factors.maximum) - factors.log_sum;
  }
};

// From the output y: y * (grad - sum(y * grad)), or grad - exp(y) * sum(grad) for log_softmax.
template <class V, class Output, bool kLogarithmic>
struct SoftmaxBackward : MapOp {
  static constexpr bool kReadsGrad = true;
  using State = SumPair<V>;  // the sum in the formula, and that of y
  using Factors = V;
  static constexpr bool kRenormalizes = !kLogarithmic && sizeof(Output) == 2;

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    return slice.reduce(State{}, [&](State sums, auto at) NORMOPS_BODY {
      if constexpr (kLogarithmic) {
        return State{sums.first + io.grad_at(at), V{}};
      } else {
        const V y = io.source_at(at);
        return State{multiply_add(y, io.grad_at(at), sums.first),
                     kRenormalizes ? sums.second + y : V{}};
      }
    });
  }

  NORMOPS_KERNEL_CODE V finish(State sums) const {
    return kRenormalizes ? renormalized(sums.first, sums.second) : sums.first;
  }

  template <class Io, class Position>
  NORMOPS_KERNEL_CODE V apply(V sum, const Io& io, Position at) const {
    const V y = io.source_at(at);
    return kLogarithmic ? multiply_add(exp_nonpositive(y), -sum, io.grad_at(at))
                        : y * (io.grad_at(at) - sum);
  }
};

}  // namespace normops
