#include "cuda/backend.h"
#include "cuda/kernels/classes.cuh"

namespace normops::cuda {

template <>
void Backend::run(const LogProbsBackwardArgs& args) {
  run_over_classes<LogProbsBackward>(args);
}

}  // namespace normops::cuda
