// What GroupNorm's two passes share on the CPU.
#pragma once

#include "core/passes/norm.h"
#include "cpu/kernels/activations.h"
#include "cpu/kernels/moments.h"
#include "cpu/stages/run.h"

namespace normops::cpu::NORMOPS_ISA {

template <class V>
struct Affine {
  NORMOPS_INLINE V operator()(Element<V> element, ChannelNorm<V> norm) const {
    return norm.affine(element.x);
  }
};

// A ramp costs less than the trip through scratch that a last step takes.
template <class V>
struct RampedAffine {
  Ramp<ScalarOf<V>> ramp;

  NORMOPS_INLINE V operator()(Element<V> element, ChannelNorm<V> norm) const {
    const V z = norm.affine(element.x);
    return ramp.pass(z, z);
  }
};

template <class V>
struct GroupNormPass : Pass {
  Norm<Role::PerChannel> norm;
  int64_t channels;
  Epsilon<ScalarOf<V>> eps{norm.eps};
  Ramp<ScalarOf<V>> ramp = norm.template ramp<ScalarOf<V>>();

  bool curves() const { return is_curved(norm.activation); }
  bool ramps() const { return norm.activation != Activation::None && !curves(); }

  template <class Slice>
  auto weights_of(const Slice& slice) const {
    const auto weights = slice.per_channel(norm.weight, 1, channels);
    const V offset = splat<V>(norm.weight_offset);
    return norm.weight_offset == 0
               ? weights
               : slice.each([&](V weight) NORMOPS_BODY { return weight + offset; }, weights);
  }

  template <class Slice>
  auto biases_of(const Slice& slice) const {
    return slice.per_channel(norm.bias, 0, channels);
  }

  template <class Slice>
  auto norms_of(const Slice& slice, Entries<V, Standardizer<V>> groups) const {
    return slice.each(ChannelNorm<V>::of, groups, weights_of(slice), biases_of(slice));
  }
};

}  // namespace normops::cpu::NORMOPS_ISA
