#include "cpu/kernels/layer_norm.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

template <class V>
struct LayerNorm : LayerNormPass<V> {
  using State = Moments<V>;
  using Factors = Standardizer<V>;

  Statistics<void> statistics;

  explicit LayerNorm(const LayerNormArgs& args)
      : LayerNormPass<V>(args), statistics(args.statistics) {}

  template <class Slice>
  auto fold(const Slice& slice) const {
    return this->moments_of(slice);
  }

  void emit(State state, Lines<V> lines) const {
    if (statistics.mean) {
      store_statistics(statistics, lines, state);
    }
  }

  Factors finish(State state, Lines<V> /*lines*/) const { return this->standardizer_of(state); }

  template <class Source, class Result>
  void write(const Slice<Source, Absent, Result>& slice, Entries<V, Factors> lines) const {
    const auto weights = this->weights.of(slice.tile());
    const auto biases = this->biases.of(slice.tile());
    if (this->activates()) {
      slice.write_with(ActivationSteps<Result>::forward(this->options), AffineByPosition<V>{},
                       lines, weights, biases);
    } else {
      slice.write(AffineByPosition<V>{}, lines, weights, biases);
    }
  }
};

}  // namespace

template <>
void Backend::run(const LayerNormArgs& args) {
  Needs needs;
  needs.table_fields = kMomentFields;
  with_dtype(args.problem.source.dtype, [&](auto element) {
    using T = decltype(element);
    run_pass<T, Absent, T>(args.problem, LayerNorm<VectorFor<T>>(args), needs);
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
