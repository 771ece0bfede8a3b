// What the two passes of LayerNorm and RMSNorm share on the CPU.
#pragma once

#include "core/passes/layer_norm.h"
#include "cpu/kernels/activations.h"
#include "cpu/kernels/moments.h"
#include "cpu/stages/run.h"

namespace normops::cpu::NORMOPS_ISA {

template <class V>
struct AffineByPosition {
  NORMOPS_INLINE V operator()(Element<V> element, Standardizer<V> line, V weight, V bias) const {
    return line.affine(element.x, weight, bias);
  }
};

template <class V>
struct LayerNormPass : Pass, LayerNormMath<V> {
  const NormOptions& options;
  PositionValues<V> weights, biases;

  template <class Args>
  explicit LayerNormPass(const Args& args)
      : LayerNormMath<V>(args),
        options(args.norm),
        weights(args.problem, args.norm.weight, 1, args.norm.weight_offset),
        biases(args.problem, args.norm.bias, -0.0, 0) {}

  bool activates() const { return options.activation != Activation::None; }
};

}  // namespace normops::cpu::NORMOPS_ISA
