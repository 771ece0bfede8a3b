// The activations, as last steps (see stages/write.h). T is the type of the full operand that the
// step touches.
#pragma once

#include "core/kernels.h"
#include "cpu/stages/write.h"

namespace normops::cpu::NORMOPS_ISA {

template <class T>
struct ActivationSteps {
  // Writes activation(z) as T.
  static LastStep<Compute<T>> forward(const NormOptions& norm);
  // Reads a gradient of T, and writes it times the slope at z, in the compute type.
  static LastStep<Compute<T>> backward(const NormOptions& norm);
};

}  // namespace normops::cpu::NORMOPS_ISA
