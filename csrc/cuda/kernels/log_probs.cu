#include "cuda/backend.h"
#include "cuda/kernels/classes.cuh"

namespace normops::cuda {

template <>
void Backend::run(const LogProbsArgs& args) {
  run_over_classes<LogProbs>(args);
}

}  // namespace normops::cuda
