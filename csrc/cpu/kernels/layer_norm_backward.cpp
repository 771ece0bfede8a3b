#include "cpu/kernels/layer_norm.h"

namespace normops::cpu::NORMOPS_ISA {

template <>
void Backend::run(const LayerNormArgs& args);

namespace {

template <class V>
struct AddWeightedGradient {
  NORMOPS_INLINE GradientSums<V> operator()(GradientSums<V> sums, Element<V> element,
                                            Standardizer<V> line, V weight) const {
    return sums.with(element.grad * weight, line.standardized(element.x));
  }
};

template <class V>
struct AddToParameters {
  NORMOPS_INLINE SumPair<V> operator()(SumPair<V> sums, Element<V> element,
                                       Recentered<V> line) const {
    return line.add(sums, element.x, element.grad);
  }
};

template <class V>
struct InputGradientByPosition {
  NORMOPS_INLINE V operator()(Element<V> element, LineGradient<V> line, V weight) const {
    return line.grad_input(element.x, element.grad, weight);
  }
};

template <class V>
struct LayerNormBackward : LayerNormPass<V> {
  using State = LineSums<V>;
  using Factors = LineGradient<V>;
  using Standardizers = Entries<V, Standardizer<V>>;

  const LayerNormBackwardArgs& args;
  Statistics<void> measured;  // unless each tile has whole lines

  LayerNormBackward(const LayerNormBackwardArgs& own, Statistics<void> statistics)
      : LayerNormPass<V>(own), args(own), measured(statistics) {}

  // Calls `body` with a slice whose gradient is that at the activation's input.
  template <class Source, class Grad, class Result, class Body>
  auto before_activation(const Slice<Source, Grad, Result>& slice, Standardizers lines,
                         bool is_kept, const Body& body) const {
    if (!this->activates()) {
      return body(slice);
    }
    if (!is_kept) {
      slice.keep_with(ActivationSteps<Grad>::backward(this->options), AffineByPosition<V>{}, lines,
                      this->weights.of(slice.tile()), this->biases.of(slice.tile()));
    }
    return body(slice.with_kept_as_grad());
  }

  // The moments' own tables are given up again.
  template <class Slice>
  Standardizers standardizers_of(const Slice& slice) const {
    const auto lines = Standardizers::made_in(slice.room());
    Room rest = slice.room();
    const Slice own(slice.tile(), rest);
    const auto stored = [&](Lines<V> some)
                            NORMOPS_BODY { return load_statistics<V>(measured, some); };
    const auto moments = measured.mean ? own.per_line(stored) : this->moments_of(own);
    for (int64_t i = 0; i < slice.tile().shape.strands(); i += kWidth<V>) {
      lines.set(i, this->standardizer_of(moments.from(i)));
    }
    return lines;
  }

  template <class Slice>
  auto fold(const Slice& slice) const {
    const Standardizers lines = standardizers_of(slice);
    const auto sums = before_activation(slice, lines, false, [&](const auto& part) {
      return part.reduce_costly(StartFrom<GradientSums<V>>{}, AddWeightedGradient<V>{}, lines,
                                this->weights.of(slice.tile()));
    });
    return slice.each([](Standardizer<V> line, GradientSums<V> own)
                          NORMOPS_BODY { return State{line, own}; },
                      lines, sums);
  }

  Factors finish(State state, Lines<V> /*lines*/) const { return this->gradient_of(state); }

  template <class Slice>
  void write(const Slice& slice, Entries<V, Factors> factors) const {
    const auto lines = Standardizers::of(factors.table());  // the first part of the factors
    before_activation(slice, lines, slice.has_kept(), [&](const auto& part) {
      // First, since the result of a transposed tile overwrites its source.
      if (args.grad_bias || args.grad_weight) {
        const PositionSums<V> sums(slice.tile(), bool{args.grad_bias}, bool{args.grad_weight});
        part.sum_positions(sums, AddToParameters<V>{},
                           Entries<V, Recentered<V>>::of(factors.table()));
      }
      part.write(InputGradientByPosition<V>{}, factors, this->weights.of(slice.tile()));
    });
  }
};

}  // namespace

template <>
void Backend::run(const LayerNormBackwardArgs& args) {
  const Problem& problem = args.problem;
  Needs needs;
  needs.table_fields = kMomentFields + 3;
  needs.keeps = needs.keeps_for_itself = args.norm.activation != Activation::None;
  needs.sums[0] = args.grad_bias;
  needs.sums[1] = args.grad_weight;
  needs.summed = Role::PerPosition;
  with_dtype(problem.source.dtype, [&](auto element) {
    using T = decltype(element);
    using Op = LayerNormBackward<VectorFor<T>>;
    const bool is_cut = plan_here(problem, completed<T, Op>(needs, problem)).bands > 1;
    const Scratch values(is_cut ? 3 * problem.geometry.lines() * sizeof(Compute<T>) : 0);
    Statistics<void> measured{};
    if (is_cut) {
      const LayerNormArgs first = measuring(args, values.as<Compute<T>>());
      Backend::run(first);
      measured = first.statistics;
    }
    run_pass<T, T, T>(problem, Op(args, measured), needs);
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
