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

// What a channel needs for the second read.
template <class T>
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

  template <int kSize, class EntryOf>
  NORMOPS_KERNEL_CODE void apply(S (&values)[kSize], S (&grads)[kSize],
                                 const EntryOf& entry_of) const {
    tables.activator.undo(grads, [&](int i) { return entry_of(i).norm.affine(values[i]); });
    NORMOPS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      values[i] = entry_of(i).norm.grad_input(values[i], grads[i], entry_of(i).terms);
    }
  }
};

// `groups` has their standardizers.
void differentiate_channels_last(const GroupNormBackwardArgs& args, void* groups);

}  // namespace normops::cuda
