#include "cpu/kernels/classes.h"

namespace normops::cpu::NORMOPS_ISA {

template <>
void Backend::run(const LogProbsBackwardArgs& args) {
  run_over_classes<LogProbsBackward>(args);
}

}  // namespace normops::cpu::NORMOPS_ISA
