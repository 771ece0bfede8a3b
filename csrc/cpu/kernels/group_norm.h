// What GroupNorm's two passes share on the CPU.
#pragma once

#include "core/passes/norm.h"
#include "cpu/kernels/activations.h"
#include "cpu/stages/run.h"

namespace normops::cpu::NORMOPS_ISA {

template <class V>
struct Affine {
  NORMOPS_INLINE V operator()(Element<V> element, ChannelNorm<V> norm) const {
    return norm.affine(element.x);
  }
};

template <class V>
struct GroupNormPass : Pass {
  Norm<Role::PerChannel> norm;
  int64_t channels;
  Epsilon<ScalarOf<V>> eps{norm.eps};

  bool activates() const { return norm.activation != Activation::None; }

  template <class Slice>
  auto weights_of(const Slice& slice) const {
    const auto weights = slice.per_channel(norm.weight, 1, channels);
    const V offset = splat<V>(norm.weight_offset);
    return norm.weight_offset == 0
               ? weights
               : slice.each([&](V weight) NORMOPS_BODY { return weight + offset; }, weights);
  }

  template <class Slice>
  auto norms_of(const Slice& slice, Entries<V, Standardizer<V>> groups) const {
    return slice.each(ChannelNorm<V>::of, groups, weights_of(slice),
                      slice.per_channel(norm.bias, 0, channels));
  }
};

}  // namespace normops::cpu::NORMOPS_ISA
