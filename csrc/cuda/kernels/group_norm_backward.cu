#include "cuda/entry_points.h"
#include "cuda/kernels/group_channels.cuh"

namespace normops::cuda {
namespace {

// The two reads of the input and its gradient. A line is a channel.
template <class T, Activation kActivation>
struct GroupNormBackward : Pass {
  using S = Compute<T>;
  using State = GradientSums<S>;
  static constexpr bool kReadsGrad = true;
  static constexpr bool kRunsWhole = false;

  GroupTables<T> tables;
  const GroupGradient<S>* by_group;

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    const auto norm = tables.template norm_of_line<kActivation>(slice.line);
    return slice.reduce(State{}, [&](State sums, auto at) {
      return norm.accumulate(sums, io.source_at(at), io.grad_at(at));
    });
  }

  NORMOPS_KERNEL_CODE GroupGradient<S> recall(int64_t line) const {
    return by_group[tables.group_channels.quotient(line)];
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const Io& io, GroupGradient<S> terms) const {
    const auto norm = tables.template norm_of_line<kActivation>(slice.line);
    io.write_steps(slice,
                   [&](auto at) { return norm.backward(io.source_at(at), io.grad_at(at), terms); });
  }
};

// Both merges read the same [samples, channels, chunks] sums.
template <class T>
struct ChannelSums {
  using S = Compute<T>;
  using State = GradientSums<S>;

  GroupNormBackwardArgs args;
  GroupTables<T> tables;
  const State* sums;
  int64_t chunks;
};

template <class T>
struct SumOverGroup : ChannelSums<T> {
  using S = Compute<T>;

  GroupGradient<S>* by_group;

  NORMOPS_KERNEL_CODE GradientSums<S> partial(int64_t group, int64_t i) const {
    const int64_t first_line = group * this->tables.group_channels.value;
    const int64_t channel = this->tables.channels.remainder(first_line) + i / this->chunks;
    const S weight = parameter_at<T>(this->tables.weight, channel, 1);
    return this->sums[first_line * this->chunks + i].weighted(weight);
  }

  NORMOPS_KERNEL_CODE void emit(GradientSums<S> weighted, int64_t group) const {
    by_group[group] = group_gradient<S>(this->args, group, weighted,
                                        this->tables.scale_of(group).inverse_deviation);
  }
};

template <class T>
struct SumOverBatch : ChannelSums<T> {
  using S = Compute<T>;

  NORMOPS_KERNEL_CODE GradientSums<S> partial(int64_t channel, int64_t i) const {
    const int64_t line = i / this->chunks * this->tables.channels.value + channel;
    return this->sums[line * this->chunks + i % this->chunks];
  }

  NORMOPS_KERNEL_CODE void emit(GradientSums<S> totals, int64_t channel) const {
    store(this->args.grad_bias, channel, totals.g);
    store(this->args.grad_weight, channel, totals.gh);
  }

  static NORMOPS_KERNEL_CODE void store(ChannelVector<void> grad, int64_t channel, S value) {
    if (grad.data != nullptr && grad.dtype == DType::Float32) {
      static_cast<float*>(grad.data)[channel] = static_cast<float>(value);
    } else if (grad.data != nullptr) {
      static_cast<T*>(grad.data)[channel] = narrow<T>(value);
    }
  }
};

template <class T, Activation kActivation>
void differentiate(const GroupNormBackwardArgs& args) {
  using Op = GroupNormBackward<T, kActivation>;
  const GroupGeometry& shape = args.problem.geometry;
  const Geometry geometry = by_channel(shape);
  const Buffers<T> io({geometry, args.problem.input, args.grad_output, args.grad_input});
  const Scratch<GroupGradient<Compute<T>>> by_group(shape.samples * shape.groups);
  const Op op{{}, GroupTables<T>(args.problem, args.mean, args.variance), by_group.get()};
  with_walk<Op>(geometry, io, [&](const auto& walk) {
    const auto partials = walk.fold(op);
    const ChannelSums<T> sums{args, op.tables, partials.get(), walk.chunks()};
    if (args.grad_weight.data != nullptr || args.grad_bias.data != nullptr) {
      launch_merge(SumOverBatch<T>{sums}, shape.channels, shape.samples * sums.chunks);
    }
    if (args.grad_input != nullptr) {
      launch_merge(SumOverGroup<T>{sums, by_group.get()}, shape.samples * shape.groups,
                   shape.channels_per_group() * sums.chunks);
      walk.apply(op);
    }
  });
}

}  // namespace

void group_norm_backward(const GroupNormBackwardArgs& args) {
  with_dtype(args.problem.dtype, [&](auto element) {
    using T = decltype(element);
    with_activation(args.problem.activation,
                    [&](auto activation) { differentiate<T, decltype(activation)::value>(args); });
  });
}

}  // namespace normops::cuda
