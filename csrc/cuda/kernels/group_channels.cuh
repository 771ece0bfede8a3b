// GroupNorm seen one channel of one sample at a time, which works in both layouts.
#pragma once

#include "core/passes/norm.h"
#include "cuda/kernels/activator.cuh"
#include "cuda/walk/pass.cuh"

namespace normops::cuda {

inline bool channels_are_last(const Problem& problem) { return problem.geometry.inner > 1; }

// Launches a kernel that fills `groups` from stored statistics. Unless those were given to the op,
// it measures again the groups whose variance has overflowed or underflowed.
void find_standardizers(const Problem& problem, double eps, Statistics<const void> statistics,
                        bool given, void* groups);

// The parameters, and the groups' standardizers once an earlier launch has stored them.
template <class T>
struct GroupTables {
  using S = Compute<T>;

  Divisor channels, group_channels, pixels;
  Input<Role::PerChannel> weight, bias;
  Standardizer<S>* groups;
  S weight_offset;
  Activator<S> activator;
  S share;  // of an element in its group

  GroupTables(const Problem& problem, const Norm<Role::PerChannel>& norm,
              Standardizer<S>* standardizers)
      : channels(problem.channels),
        group_channels(problem.geometry.span),
        pixels(problem.geometry.reduced),
        weight(norm.weight),
        bias(norm.bias),
        groups(standardizers),
        weight_offset(static_cast<S>(norm.weight_offset)),
        activator(norm),
        share(static_cast<S>(1.0 / static_cast<double>(problem.geometry.line_elements()))) {}

  NORMOPS_KERNEL_CODE void prefetch(int64_t channel) const {
    prefetch_parameter(weight, channel);
    prefetch_parameter(bias, channel);
  }

  static NORMOPS_KERNEL_CODE void prefetch_parameter(Input<Role::PerChannel> parameter,
                                                     int64_t channel) {
    if (parameter) {
      const int64_t bytes = parameter.dtype == DType::Float32 ? sizeof(float) : sizeof(T);
      cuda::prefetch(static_cast<const char*>(parameter.data) + channel * bytes);
    }
  }

  NORMOPS_KERNEL_CODE S weight_of(int64_t channel) const {
    return parameter_at<T>(weight, channel, 1) + weight_offset;
  }

  NORMOPS_KERNEL_CODE ChannelNorm<S> norm(Standardizer<S> group, int64_t channel) const {
    return ChannelNorm<S>::of(group, weight_of(channel), parameter_at<T>(bias, channel, 0));
  }

  NORMOPS_KERNEL_CODE ChannelNorm<S> norm_of_strand(int64_t strand) const {
    return norm(groups[group_channels.quotient(strand)], channels.remainder(strand));
  }
};

}  // namespace normops::cuda
