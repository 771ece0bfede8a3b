#include "cuda/kernels/group_sums.cuh"
#include "cuda/walk/merge.cuh"

namespace normops::cuda {
namespace {

// Both merges read the same [samples, channels, chunks] sums. The one by group finds the shifts.
template <class T>
struct ChannelSums {
  using S = Compute<T>;
  using State = GradientSums<S>;

  GroupNormBackwardArgs args;
  GroupTables<T> tables;
  const State* sums;
  Divisor chunks;
  S* shifts;
};

template <class T>
struct SumOverGroup : ChannelSums<T> {
  using S = Compute<T>;

  GroupGradient<S>* by_group;

  NORMOPS_KERNEL_CODE GradientSums<S> partial(int64_t group, int64_t i) const {
    const int64_t first_line = group * this->tables.group_channels.value;
    const int64_t channel = this->tables.channels.remainder(first_line) + this->chunks.quotient(i);
    const S weight = this->tables.weight_of(channel);
    return this->sums[first_line * this->chunks.value + i].weighted(weight, this->tables.share);
  }

  NORMOPS_KERNEL_CODE void emit(GradientSums<S> means, int64_t group) const {
    means = effective_means(this->args, means);
    by_group[group] = GroupGradient<S>::of(this->args, Line<T>{group}, this->tables.groups[group],
                                           means, this->tables.share);
    this->shifts[group] = means.h;
  }
};

// In double, since a channel may have millions of terms, and is held to the size of the largest.
template <class T>
struct SumOverBatch : ChannelSums<T> {
  using S = Compute<T>;
  using State = SumPair<double>;

  NORMOPS_KERNEL_CODE State partial(int64_t channel, int64_t i) const {
    const int64_t line = this->chunks.quotient(i) * this->tables.channels.value + channel;
    const GradientSums<S> part = this->sums[line * this->chunks.value + this->chunks.remainder(i)];
    const SumPair<S> terms =
        part.for_parameters(this->shifts[this->tables.group_channels.quotient(line)]);
    return {terms.first, terms.second};
  }

  NORMOPS_KERNEL_CODE void emit(State totals, int64_t channel) const {
    store_at<T>(this->args.grad_bias, channel, static_cast<S>(totals.first));
    store_at<T>(this->args.grad_weight, channel, static_cast<S>(totals.second));
  }
};

}  // namespace

template <class T>
void GroupSums<T>::over_batch(const GroupNormBackwardArgs& args, const GroupTables<T>& tables,
                              const GradientSums<S>* sums, int64_t chunks, S* shifts) {
  const Problem& problem = args.problem;
  if (args.grad_weight || args.grad_bias) {
    launch_merge(SumOverBatch<T>{{args, tables, sums, Divisor(chunks), shifts}}, problem.channels,
                 problem.geometry.strands() / problem.channels * chunks);
  }
}

template <class T>
void GroupSums<T>::over_groups_and_batch(const GroupNormBackwardArgs& args,
                                         const GroupTables<T>& tables, const GradientSums<S>* sums,
                                         int64_t chunks, GroupGradient<S>* by_group) {
  const Geometry& geometry = args.problem.geometry;
  const Scratch<S> shifts(geometry.lines());
  launch_merge(SumOverGroup<T>{{args, tables, sums, Divisor(chunks), shifts.get()}, by_group},
               geometry.lines(), geometry.span * chunks);
  over_batch(args, tables, sums, chunks, shifts.get());
}

template struct GroupSums<float>;
template struct GroupSums<double>;
template struct GroupSums<Float16>;
template struct GroupSums<BFloat16>;

}  // namespace normops::cuda
