#include "cpu/kernels/moments.h"
#include "cpu/stages/run.h"

namespace normops::cpu::NORMOPS_ISA {

template <>
void Backend::run(const VarianceArgs& args) {
  Needs needs;
  needs.joins_strands = true;
  with_dtype(args.problem.source.dtype, [&](auto element) {
    using T = decltype(element);
    run_pass<T, Absent, Absent>(args.problem, Variance<VectorFor<T>>{{}, args}, needs);
  });
}

template <>
void Backend::run(const VarianceBackwardArgs& args) {
  Needs needs;
  needs.joins_strands = true;
  with_dtype(args.problem.source.dtype, [&](auto element) {
    using T = decltype(element);
    run_pass<T, Absent, T>(args.problem, VarianceBackward<VectorFor<T>>(args), needs);
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
