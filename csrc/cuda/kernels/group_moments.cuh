// What GroupNorm's forward pass has in both layouts: storing a group's moments.
#pragma once

#include "cuda/kernels/group_channels.cuh"

namespace normops::cuda {

// Passes derive from this, so that all activations and both layouts share one merge kernel.
template <class T>
struct GroupMoments : DevicePass {
  using S = Compute<T>;
  using State = Moments<S>;

  GroupTables<T> tables;
  Statistics<void> statistics;
  Epsilon<S> eps;

  // `groups` is null unless a later launch is to write the result.
  GroupMoments(const GroupNormArgs& args, Standardizer<S>* groups)
      : tables(args.problem, args.norm, groups), statistics(args.statistics), eps(args.norm.eps) {}

  NORMOPS_KERNEL_CODE void emit(State state, int64_t group) const {
    store_statistics(statistics, Line<T>{group}, state);
    if (tables.groups != nullptr) {
      tables.groups[group] = Standardizer<S>::of(state, eps);
    }
  }
};

inline void find_given_standardizers(const GroupNormArgs& args, void* groups) {
  const auto read = [](Output<Role::PerLine> given) {
    return Input<Role::PerLine>{given.data, given.dtype};
  };
  const Statistics<void>& given = args.statistics;
  find_standardizers(
      args.problem, args.norm.eps,
      {read(given.mean), read(given.variance), read(given.scale), read(given.offset)},
      /*given=*/true, groups);
}

}  // namespace normops::cuda
