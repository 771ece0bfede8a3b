#include "cpu/kernels/group_norm.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

template <class V>
struct GroupNorm : GroupNormPass<V> {
  using State = Moments<V>;
  using Factors = Standardizer<V>;

  const GroupNormArgs& args;

  template <class Slice>
  auto fold(const Slice& slice) const {
    return fold_moments<V>(slice, this->eps.least_square);
  }

  void emit(State state, Lines<V> lines) const {
    if (!args.statistics_given) {
      store_statistics(args.statistics, lines, state);
    }
  }

  Factors finish(State state, Lines<V> lines) const {
    return Factors::of(args.statistics_given ? load_statistics<V>(args.statistics, lines) : state,
                       this->eps);
  }

  template <class Source, class Result>
  void write(const Slice<Source, Absent, Result>& slice, Entries<V, Factors> groups) const {
    const auto norms = this->norms_of(slice, groups);
    if (this->curves()) {
      slice.write_with(ActivationSteps<Result>::forward(this->norm), Affine<V>{}, norms);
    } else if (this->ramps()) {
      slice.write(RampedAffine<V>{this->ramp}, norms);
    } else {
      slice.write(Affine<V>{}, norms);
    }
  }
};

}  // namespace

template <>
void Backend::run(const GroupNormArgs& args) {
  const Problem& problem = args.problem;
  Needs needs;
  needs.folds = !args.statistics_given;
  needs.joins_strands = true;
  const DType output_dtype = problem.result ? problem.result.dtype : problem.source.dtype;
  with_dtypes(problem.source.dtype, output_dtype, [&](auto input, auto output) {
    using T = decltype(input);
    run_pass<T, Absent, decltype(output)>(
        problem, GroupNorm<VectorFor<T>>{{{}, args.norm, problem.channels}, args}, needs);
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
