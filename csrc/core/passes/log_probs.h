// Per-line results of scaled logits, and their gradient. With kGeneral, there may be a cap, and a
// weighted total of the log-probabilities.
//
// `Classes` is how a device reads what belongs to the classes:
//
//   pick(lines)              gives a Target with the logit of each line's target
//   locate(lines, slice)     the same with the target's step in the slice, which may lie outside it
//   steps(slice), weights(slice)     to be given to a loop, which gets each element's own
#pragma once

#include "core/kernels.h"
#include "core/passes/softmax.h"
#include "core/states/logit_sums.h"

namespace normops {

template <class V>
struct Target {
  V value;
  V counts;  // 0 if the line is ignored, and otherwise 1
};

// Of any target. One that is too far to be exact is also outside every slice.
template <class S>
NORMOPS_INLINE S step_of(int64_t target, int64_t first_class) {
  return static_cast<S>(static_cast<int64_t>(static_cast<uint64_t>(target) - first_class));
}

// Of gaps that are each some `distance` times one factor.
template <class V>
struct GapSums {
  // The number and the terms of all but the maxima, whose terms would swamp these, or be NaN.
  V count, terms;
  V distances;  // each times its term

  static NORMOPS_INLINE GapSums none() { return {-V{}, -V{}, -V{}}; }

  template <bool kHasEntropy>
  NORMOPS_INLINE GapSums with(V x, V peak, V distance, V factor) const {
    const V term = exp_term(distance, factor);
    const V finite = larger(splat<V>(-1e30), distance);  // or its term's 0 would give NaN
    const auto is_maximum = x == peak;
    return {add_unless(is_maximum, count, splat<V>(1)), add_unless(is_maximum, terms, term),
            kHasEntropy ? multiply_add(term, finite, distances) : distances};
  }

  NORMOPS_INLINE LogitSums<V> state(V length, V peak, V rate, V factor) const {
    return {{peak, (length - count - 1) + terms}, -distances * factor, rate};
  }
};

template <class V>
NORMOPS_INLINE GapSums<V> merge(GapSums<V> a, GapSums<V> b) {
  return {a.count + b.count, a.terms + b.terms, a.distances + b.distances};
}

// Numbers rather than vectors, which a pass would have to be aligned for.
template <class V>
struct ScaleOptions {
  ScalarOf<V> rate, cap;

  explicit ScaleOptions(const LogitOptions& options)
      : rate(static_cast<ScalarOf<V>>(1 / options.temperature)),
        cap(static_cast<ScalarOf<V>>(options.softcap)) {}

  NORMOPS_INLINE bool is_capped() const { return cap > 0; }
  NORMOPS_INLINE LogitScale<V> spread() const { return {splat<V>(rate), splat<V>(cap)}; }
};

template <class V, bool kGeneral, class Classes>
struct LogProbs : Pass {
  static constexpr bool kWrites = false;
  using State = std::conditional_t<kGeneral, GeneralLogitSums<V>, LogitSums<V>>;

  Classes classes;
  ScaleOptions<V> scale;
  LogitResults<void> results;
  Normalizer<void> normalizer;

  LogProbs(const LogProbsArgs& args, const Classes& reader)
      : classes(reader), scale(args.options), results(args.results), normalizer(args.normalizer) {}

  template <class Slice>
  NORMOPS_KERNEL_CODE auto fold(const Slice& slice) const {
    const auto peaks = ShiftedByMaximum<V>::peaks_of(slice);
    if constexpr (kGeneral) {
      return fold_general(slice, peaks);
    } else {
      const V rate = splat<V>(scale.rate);
      const auto shifts = shifts_of(slice, peaks);
      const auto summarize = [&](Peak<V> peak, GapSums<V> sums) NORMOPS_BODY {
        return sums.state(splat<V>(slice.length()), peak.value, rate, rate);
      };
      return slice.each(
          summarize, peaks,
          results.entropy ? sum_gaps<true>(slice, shifts) : sum_gaps<false>(slice, shifts));
    }
  }

  template <class Lines>
  NORMOPS_KERNEL_CODE void emit(State state, const Lines& lines) const {
    const Target<V> target = classes.pick(lines);
    const auto store = [&](Output<Role::PerLine> result, V value) NORMOPS_BODY {
      lines.store(result, target.counts == V{} ? V{} : value);
    };
    const LogitSums<V>& sums = state.plain();
    const auto is_all_masked = sums.powers.rest < V{};
    const V log_sum = is_all_masked ? V{} : sums.powers.log_sum();
    const V top = state.top();
    // As in log_softmax, a line whose largest logit is infinite has no log-probabilities.
    const V unless_infinite = (kGeneral && scale.is_capped() ? top : sums.powers.maximum) * V{};
    store(results.log_prob, state.gap_of(target.value) - log_sum + unless_infinite);
    store(results.logsumexp, top + log_sum);
    store(results.entropy, is_all_masked ? V{} : log_sum + sums.surprise / sums.powers.sum());
    if constexpr (kGeneral) {
      store(results.total, state.gaps - state.weights * log_sum + unless_infinite);
    }
    store(normalizer.maximum, sums.powers.maximum);
    store(normalizer.log_sum, log_sum);
  }

 private:
  template <class Slice, class Peaks>
  static NORMOPS_KERNEL_CODE auto shifts_of(const Slice& slice, const Peaks& peaks) {
    return slice.each([](Peak<V> peak) NORMOPS_BODY { return finite_shift(peak.value); }, peaks);
  }

  template <bool kHasEntropy, class Slice, class Shifts>
  NORMOPS_KERNEL_CODE auto sum_gaps(const Slice& slice, const Shifts& shifts) const {
    const auto absorb = [rate = scale.rate](GapSums<V> sums, Element<V> element,
                                            V peak) NORMOPS_BODY {
      return sums.template with<kHasEntropy>(element.x, peak, element.x - peak, splat<V>(rate));
    };
    return slice.reduce_costly(StartFrom<GapSums<V>>{}, absorb, shifts);
  }

  // A loop for each state keeps a GPU thread's within its registers. The slice is in cache by now.
  template <class Slice, class Peaks>
  NORMOPS_KERNEL_CODE auto fold_general(const Slice& slice, const Peaks& peaks) const {
    const bool is_capped = scale.is_capped();
    const auto gaps = slice.each(
        [&](Peak<V> peak) NORMOPS_BODY { return LineGaps<V>::from(peak.value, scale.spread()); },
        peaks);
    const auto absorb = [is_capped](GapSums<V> sums, Element<V> element, V peak,
                                    LineGaps<V> line) NORMOPS_BODY {
      return sums.template with<true>(element.x, peak, line.of(element.x, is_capped).value,
                                      splat<V>(1));
    };
    const auto weigh = [is_capped](SumPair<V> sums, Element<V> element, LineGaps<V> line,
                                   V weight) NORMOPS_BODY {
      const V gap = line.of(element.x, is_capped).value;
      return SumPair<V>{multiply_add(weight, gap, sums.first), sums.second + weight};
    };
    const auto summarize = [&](Peak<V> peak, GapSums<V> sums, SumPair<V> totals) NORMOPS_BODY {
      const LogitScale<V> own = scale.spread();
      return State{sums.state(splat<V>(slice.length()), peak.value, own.rate, splat<V>(1)), own.cap,
                   totals.first, totals.second};
    };
    const auto sums =
        slice.reduce_costly(StartFrom<GapSums<V>>{}, absorb, shifts_of(slice, peaks), gaps);
    const auto no_totals = [](Peak<V> /*peak*/) NORMOPS_BODY { return SumPair<V>::none(); };
    return slice.each(summarize, peaks, sums,
                      results.total ? slice.reduce_costly(StartFrom<SumPair<V>>{}, weigh, gaps,
                                                          classes.weights(slice))
                                    : slice.each(no_totals, peaks));
  }
};

// With p the probabilities, the gradient at z is
//
//   p (d logsumexp - d log_prob - d entropy (log p + entropy)) + d log_prob [at the target]
//   + d total * weight
template <class V, bool kGeneral, class Classes>
struct LogProbsBackward : Pass {
  static constexpr bool kFolds = false;
  using State = Sum<V>;  // unused

  Classes classes;
  ScaleOptions<V> scale;
  LogitResults<const void> grads;
  Input<Role::PerLine> entropy;
  Normalizer<const void> normalizer;

  LogProbsBackward(const LogProbsBackwardArgs& args, const Classes& reader)
      : classes(reader),
        scale(args.options),
        grads(args.grads),
        entropy(args.entropy),
        normalizer(args.normalizer) {}

  template <class Slice>
  NORMOPS_KERNEL_CODE void write(const Slice& slice) const {
    const auto lines =
        slice.per_line([&](const auto& own) NORMOPS_BODY { return line_of(own, slice); });
    if constexpr (kGeneral) {
      const auto formula = [is_capped = scale.is_capped()](Element<V> element, Line line, V step,
                                                           V weight) NORMOPS_BODY {
        const Gap<V> gap = line.gaps.of(element.x, is_capped);
        const V at_z = multiply_add(weight, line.of_total, line.gradient(gap.value, step));
        return line.where_counted(element.x, at_z * gap.slope);
      };
      slice.write(formula, lines, classes.steps(slice), classes.weights(slice));
    } else {
      const auto formula = [](Element<V> element, Line line, V step) NORMOPS_BODY {
        return line.where_counted(element.x, line.gradient(line.gaps.of(element.x), step));
      };
      slice.write(formula, lines, classes.steps(slice));
    }
  }

 private:
  // The gradients are times the rate.
  struct Line {
    std::conditional_t<kGeneral, LineGaps<V>, LinearGaps<V>> gaps;
    V log_sum;
    Target<V> target;
    V of_power, of_log, of_target, of_total;

    NORMOPS_INLINE V gradient(V gap, V step) const {
      const V log_p = gap - log_sum;
      const V dense = exp_term(log_p) * multiply_add(finite_gap(log_p), of_log, of_power);
      return add_unless(step != target.value, dense, of_target);
    }

    NORMOPS_INLINE V where_counted(V x, V value) const {
      return x == splat<V>(-INFINITY) || target.counts == V{} ? V{} : value;
    }
  };

  template <class Lines, class Slice>
  NORMOPS_KERNEL_CODE Line line_of(const Lines& lines, const Slice& slice) const {
    const auto scaled = [&](Input<Role::PerLine> grad)
                            NORMOPS_BODY { return lines.load(grad, 0) * scale.rate; };
    Line line;
    if constexpr (kGeneral) {
      line.gaps = LineGaps<V>::from(lines.load(normalizer.maximum, 0), scale.spread());
    } else {
      line.gaps = LinearGaps<V>::from(lines.load(normalizer.maximum, 0), splat<V>(scale.rate));
    }
    line.log_sum = lines.load(normalizer.log_sum, 0);
    line.target = classes.locate(lines, slice);
    line.of_log = -scaled(grads.entropy);
    line.of_target = scaled(grads.log_prob);
    line.of_total = scaled(grads.total);
    line.of_power =
        multiply_add(line.of_log, lines.load(entropy, 0), scaled(grads.logsumexp) - line.of_target);
    return line;
  }
};

}  // namespace normops
