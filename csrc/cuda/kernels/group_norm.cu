#include "cuda/backend.h"
#include "cuda/kernels/group_norm_channels_last.cuh"
#include "cuda/kernels/group_norm_planar.cuh"

namespace normops::cuda {

template <>
void Backend::run(const GroupNormArgs& args) {
  const Problem& problem = args.problem;
  const DType output_dtype = problem.result ? problem.result.dtype : problem.source.dtype;
  with_dtypes(problem.source.dtype, output_dtype, [&](auto input, auto output) {
    using Input = decltype(input);
    using Output = decltype(output);
    if (channels_are_last(problem) && problem.geometry.reduced > 1) {
      normalize_channels_last<Input, Output>(args);
    } else {
      normalize_planar<Input, Output>(args);
    }
  });
}

}  // namespace normops::cuda
