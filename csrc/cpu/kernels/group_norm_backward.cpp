#include "cpu/kernels/group_norm.h"

namespace normops::cpu::NORMOPS_ISA {

template <>
void Backend::run(const GroupNormArgs& args);

namespace {

template <class V>
struct AddGradient {
  NORMOPS_INLINE GradientSums<V> operator()(GradientSums<V> sums, Element<V> element,
                                            Standardizer<V> group) const {
    return sums.with(element.grad, group.standardized(element.x));
  }
};

template <class V>
struct InputGradient {
  struct Terms {
    ChannelNorm<V> norm;
    GroupGradient<V> group;
  };

  NORMOPS_INLINE V operator()(Element<V> element, Terms terms) const {
    return terms.norm.grad_input(element.x, element.grad, terms.group);
  }
};

// The same two through a ramp, which is cheaper to take twice than to keep.
template <class V>
struct ThroughRamp {
  Ramp<ScalarOf<V>> ramp;

  NORMOPS_INLINE Element<V> before(Element<V> element, ChannelNorm<V> norm) const {
    return {element.x, ramp.pass(element.grad, norm.affine(element.x))};
  }

  NORMOPS_INLINE GradientSums<V> operator()(GradientSums<V> sums, Element<V> element,
                                            ChannelNorm<V> norm) const {
    return AddGradient<V>{}(sums, before(element, norm), norm.group);
  }

  NORMOPS_INLINE V operator()(Element<V> element, typename InputGradient<V>::Terms terms) const {
    return InputGradient<V>{}(before(element, terms.norm), terms);
  }
};

// With a curved activation, both passes start from the gradient at its input, which is kept if it
// can be.
template <class V>
struct GroupNormBackward : GroupNormPass<V> {
  using State = GradientSums<V>;
  struct Factors {
    Standardizer<V> group;
    GroupGradient<V> gradient;
    V mean_h;
  };

  const GroupNormBackwardArgs& args;
  ScalarOf<V> share = 1.0 / args.problem.geometry.line_elements();

  NORMOPS_INLINE Standardizer<V> group_of(Lines<V> lines) const {
    return Standardizer<V>::of(load_statistics<V>(args.statistics, lines), this->eps);
  }

  template <class Source, class Grad, class Result>
  auto before_activation(const Slice<Source, Grad, Result>& slice,
                         Entries<V, Standardizer<V>> groups, bool is_kept) const {
    if (!is_kept) {
      slice.keep_with(ActivationSteps<Grad>::backward(this->norm), Affine<V>{},
                      this->norms_of(slice, groups));
    }
    return slice.with_kept_as_grad();
  }

  template <class Slice>
  auto fold(const Slice& slice) const {
    const auto groups =
        slice.per_line([&](Lines<V> lines) NORMOPS_BODY { return group_of(lines); });
    const auto sum_up = [&](const auto& part) {
      return part.reduce(StartFrom<State>{}, AddGradient<V>{}, groups);
    };
    const auto sums = [&] {
      if (this->ramps()) {
        return slice.reduce(StartFrom<State>{}, ThroughRamp<V>{this->ramp},
                            this->norms_of(slice, groups));
      }
      return this->curves() ? sum_up(before_activation(slice, groups, false)) : sum_up(slice);
    }();
    if (args.grad_weight || args.grad_bias) {
      slice.remember(sums);
    }
    return slice.each([&](State own, V weight)
                          NORMOPS_BODY { return own.weighted(weight, splat<V>(share)); },
                      sums, this->weights_of(slice));
  }

  Factors finish(State means, Lines<V> lines) const {
    const Standardizer<V> group = group_of(lines);
    means = effective_means(args, means);
    return {group, GroupGradient<V>::of(args, lines, group, means, splat<V>(share)), means.h};
  }

  template <class Slice>
  void write(const Slice& slice, Entries<V, Factors> factors) const {
    if (args.grad_weight || args.grad_bias) {
      slice.remember(slice.each([](State own, Factors line)
                                    NORMOPS_BODY { return own.for_parameters(line.mean_h); },
                                slice.template remembered<State>(), factors));
    }
    if (!args.problem.result) {
      return;
    }
    const auto terms = slice.each(
        [](Factors line, V weight, V bias) NORMOPS_BODY {
          return typename InputGradient<V>::Terms{ChannelNorm<V>::of(line.group, weight, bias),
                                                  line.gradient};
        },
        factors, this->weights_of(slice), this->biases_of(slice));
    if (this->ramps()) {
      slice.write(ThroughRamp<V>{this->ramp}, terms);
    } else if (this->curves()) {
      // The standardizer is the first part of the factors.
      const auto groups = Entries<V, Standardizer<V>>::of(factors.table());
      before_activation(slice, groups, slice.has_kept()).write(InputGradient<V>{}, terms);
    } else {
      slice.write(InputGradient<V>{}, terms);
    }
  }
};

// Where a stored variance has overflowed or underflowed, the statistics are taken again, with a
// scale. The other groups keep theirs, and so their bits.
template <class S, class Body>
void with_usable_statistics(GroupNormBackwardArgs args, const Body& body) {
  const int64_t lines = args.problem.geometry.lines();
  const Epsilon<S> eps(args.norm.eps);
  const auto* mean = static_cast<const S*>(args.statistics.mean.data);
  const auto* variance = static_cast<const S*>(args.statistics.variance.data);
  const auto is_lost = [&](S stored) { return eps.must_measure_again(stored); };
  if (args.statistics_given || std::none_of(variance, variance + lines, is_lost)) {
    return body(args);
  }
  const Scratch scratch(3 * lines * sizeof(S));
  S* const again[] = {scratch.as<S>(), scratch.as<S>() + lines, scratch.as<S>() + 2 * lines};
  const DType dtype = args.statistics.mean.dtype;
  const Problem& problem = args.problem;
  Backend::run(GroupNormArgs{{problem.geometry, problem.strides, problem.source},
                             args.norm,
                             {{again[0], dtype}, {again[1], dtype}, {again[2], dtype}}});
  for (int64_t line = 0; line < lines; ++line) {
    if (!is_lost(variance[line])) {
      again[0][line] = mean[line];
      again[1][line] = variance[line];
      again[2][line] = 1;
    }
  }
  args.statistics = {{again[0], dtype}, {again[1], dtype}, {again[2], dtype}};
  body(args);
}

}  // namespace

template <>
void Backend::run(const GroupNormBackwardArgs& args) {
  const Problem& problem = args.problem;
  Needs needs;
  needs.table_fields = 27;
  needs.keeps = needs.keeps_for_itself = needs.keeps_parts = is_curved(args.norm.activation);
  needs.sums[0] = args.grad_bias;
  needs.sums[1] = args.grad_weight;
  with_dtypes(problem.source.dtype, problem.grad.dtype, [&](auto input, auto output) {
    using T = decltype(input);
    with_usable_statistics<Compute<T>>(args, [&](const GroupNormBackwardArgs& usable) {
      run_pass<T, decltype(output), T>(
          problem, GroupNormBackward<VectorFor<T>>{{{}, args.norm, problem.channels}, usable},
          needs);
    });
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
