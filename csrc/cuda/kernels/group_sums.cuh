// The steps of GroupNorm's backward pass that come between the two reads, in both layouts.
#pragma once

#include "cuda/kernels/group_channels.cuh"

namespace normops::cuda {

// Each reads the [samples, channels, chunks] sums that the launch before it wrote.
template <class T>
struct GroupSums {
  using S = Compute<T>;

  // Writes the parameters' gradients. `shifts` has the mean of h for each group.
  static void over_batch(const GroupNormBackwardArgs& args, const GroupTables<T>& tables,
                         const GradientSums<S>* sums, int64_t chunks, S* shifts);
  // Finds the shifts and `by_group` first.
  static void over_groups_and_batch(const GroupNormBackwardArgs& args, const GroupTables<T>& tables,
                                    const GradientSums<S>* sums, int64_t chunks,
                                    GroupGradient<S>* by_group);
};

// Adds an element to its channel's sums, in the first read.
template <Activation kActivation, class S>
NORMOPS_KERNEL_CODE GradientSums<S> add_gradient(GradientSums<S> sums, ChannelNorm<S> norm, S x,
                                                 S grad, Ramp<S> ramp) {
  return sums.with(activation_backward<kActivation>(grad, norm.affine(x), ramp),
                   norm.group.standardized(x));
}

// What a channel needs for the second read.
template <class T, Activation kActivation>
struct ChannelGradient {
  using S = Compute<T>;
  struct Entry {
    ChannelNorm<S> norm;
    GroupGradient<S> terms;
  };
  static constexpr bool kReadsGrad = true;

  GroupTables<T> tables;
  const GroupGradient<S>* by_group;

  NORMOPS_KERNEL_CODE Entry recall(int64_t line) const {
    return {tables.norm_of_strand(line), by_group[tables.group_channels.quotient(line)]};
  }

  NORMOPS_KERNEL_CODE S apply(Entry entry, S x, S grad) const {
    const S g = activation_backward<kActivation>(grad, entry.norm.affine(x), tables.ramp);
    return entry.norm.grad_input(x, g, entry.terms);
  }
};

// `groups` has their standardizers.
void differentiate_channels_last(const GroupNormBackwardArgs& args, void* groups);

}  // namespace normops::cuda
