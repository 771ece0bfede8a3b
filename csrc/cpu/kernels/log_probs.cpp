#include "cpu/kernels/classes.h"

namespace normops::cpu::NORMOPS_ISA {

template <>
void Backend::run(const LogProbsArgs& args) {
  run_over_classes<LogProbs>(args);
}

}  // namespace normops::cpu::NORMOPS_ISA
