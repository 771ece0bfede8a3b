#include "cuda/entry_points.h"
#include "cuda/kernels/group_channels.cuh"

namespace normops::cuda {
namespace {

// What the weight's gradient is to leave out of each h in a group.
template <class S>
NORMOPS_KERNEL_CODE S shift_of(const GroupNormBackwardArgs& args, GroupScale<S> scale, S sum_of_h) {
  const auto count = static_cast<S>(args.problem.geometry.group_elements());
  return is_far_from_zero(scale.mean, scale.inverse_deviation) ? sum_of_h / count : S{};
}

// The two reads of the input and its gradient. A line is a channel.
template <class T, Activation kActivation>
struct GroupNormBackward : Pass {
  using S = Compute<T>;
  using State = GradientSums<S>;
  using Norm = ChannelNorm<kActivation, S>;
  static constexpr bool kReadsGrad = true;
  static constexpr bool kRunsWhole = false;

  GroupTables<T> tables;
  const GroupGradient<S>* by_group;

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    return fold_with(tables.template norm_of_line<kActivation>(slice.line), slice, io);
  }

  template <class Slice, class Io>
  static NORMOPS_KERNEL_CODE State fold_with(Norm norm, const Slice& slice, const Io& io) {
    return slice.reduce(State{}, [&](State sums, auto at) {
      return norm.accumulate(sums, io.source_at(at), io.grad_at(at));
    });
  }

  NORMOPS_KERNEL_CODE GroupGradient<S> recall(int64_t line) const {
    return by_group[tables.group_channels.quotient(line)];
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const Io& io, GroupGradient<S> terms) const {
    write_with(tables.template norm_of_line<kActivation>(slice.line), slice, io, terms);
  }

  template <class Slice, class Io>
  static NORMOPS_KERNEL_CODE void write_with(Norm norm, const Slice& slice, const Io& io,
                                             GroupGradient<S> terms) {
    io.write_steps(slice,
                   [&](auto at) { return norm.backward(io.source_at(at), io.grad_at(at), terms); });
  }
};

// One read, for a contiguous group that fits in registers. Its channels are a family of rows.
template <class T, Activation kActivation>
struct WholeGroupKernel {
  using S = Compute<T>;
  using Op = GroupNormBackward<T, kActivation>;
  static constexpr int kMostThreads = kMostRowThreads;
  static constexpr int kLeastBlocks = 1;

  GroupTables<T> tables;
  GroupNormBackwardArgs args;
  Buffers<T> io;
  RowPlan plan;
  GradientSums<S>* partials;  // [samples, channels]
  S* shifts;                  // [samples, groups]
  SmallDivisor team{plan.team};

  NORMOPS_KERNEL_CODE void run() const {
    const int thread = static_cast<int>(threadIdx.x);
    const unsigned group = blockIdx.x;
    const int channel = team.quotient(thread);
    const int64_t channels = tables.group_channels.value;
    const Seat seat{group * channels + channel, 0, channel < channels, thread - channel * plan.team,
                    channel * plan.team / kWarp};

    using Held = Registers<Op, Buffers<T>>;
    const typename Held::Slice slice(seat, plan, tables.pixels.value, io);
    const Held held(io, slice);
    const GroupScale<S> scale = tables.scale_of(group);
    const int64_t parameter = tables.channels.remainder(slice.line);
    const S weight = parameter_at<T>(tables.weight, parameter, 1);
    const auto norm = tables.template norm<kActivation>(scale, parameter);

    const GradientSums<S> sums = Op::fold_with(norm, slice, held);
    const GradientSums<S> total = merge_team(
        slice.leads ? sums.weighted(weight) : GradientSums<S>{}, static_cast<int>(blockDim.x));
    if (slice.leads) {
      // The channel is found again, which spares a register while the data is held.
      partials[group * channels + team.quotient(opaque(thread))] = sums;
    }
    if (thread == 0) {
      shifts[group] = shift_of(args, scale, total.h);
    }
    Op::write_with(norm, slice, held,
                   group_gradient<S>(args, group, total, scale.inverse_deviation));
  }
};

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
    const S weight = parameter_at<T>(this->tables.weight, channel, 1);
    return this->sums[first_line * this->chunks.value + i].weighted(weight);
  }

  NORMOPS_KERNEL_CODE void emit(GradientSums<S> weighted, int64_t group) const {
    const GroupScale<S> scale = this->tables.scale_of(group);
    by_group[group] = group_gradient<S>(this->args, group, weighted, scale.inverse_deviation);
    this->shifts[group] = shift_of(this->args, scale, weighted.h);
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
    return {part.g, without_shift(part.gh, part.g,
                                  this->shifts[this->tables.group_channels.quotient(line)])};
  }

  NORMOPS_KERNEL_CODE void emit(State totals, int64_t channel) const {
    store(this->args.grad_bias, channel, static_cast<S>(totals.first));
    store(this->args.grad_weight, channel, static_cast<S>(totals.second));
  }

  static NORMOPS_KERNEL_CODE void store(ChannelVector<void> grad, int64_t channel, S value) {
    if (grad.data != nullptr && grad.dtype == DType::Float32) {
      static_cast<float*>(grad.data)[channel] = static_cast<float>(value);
    } else if (grad.data != nullptr) {
      static_cast<T*>(grad.data)[channel] = narrow<T>(value);
    }
  }
};

template <class T>
void sum_over_batch(const ChannelSums<T>& sums) {
  const GroupGeometry& shape = sums.args.problem.geometry;
  if (sums.args.grad_weight.data != nullptr || sums.args.grad_bias.data != nullptr) {
    launch_merge(SumOverBatch<T>{sums}, shape.channels, shape.samples * sums.chunks.value);
  }
}

template <class T, Activation kActivation>
void differentiate(const GroupNormBackwardArgs& args) {
  using S = Compute<T>;
  using Op = GroupNormBackward<T, kActivation>;
  const GroupGeometry& shape = args.problem.geometry;
  const Geometry geometry = by_channel(shape);
  const Buffers<T> io({geometry, args.problem.input, args.grad_output, args.grad_input});
  const GroupTables<T> tables(args.problem, args.mean, args.variance);
  const Scratch<S> shifts(shape.samples * shape.groups);

  if (geometry.inner == 1 && args.grad_input != nullptr) {
    if (const auto plan = plan_families(geometry, shape.channels_per_group(), footprint_of<Op>(io),
                                        current_card())) {
      const Scratch<GradientSums<S>> partials(geometry.outer);
      launch(
          WholeGroupKernel<T, kActivation>{tables, args, io, *plan, partials.get(), shifts.get()},
          plan->grid);
      return sum_over_batch<T>({args, tables, partials.get(), Divisor(1), shifts.get()});
    }
  }

  const Scratch<GroupGradient<S>> by_group(shape.samples * shape.groups);
  const Op op{{}, tables, by_group.get()};
  with_walk<Op>(geometry, io, [&](const auto& walk) {
    const auto partials = walk.fold(op);
    const ChannelSums<T> sums{args, tables, partials.get(), Divisor(walk.chunks()), shifts.get()};
    launch_merge(SumOverGroup<T>{sums, by_group.get()}, shape.samples * shape.groups,
                 shape.channels_per_group() * walk.chunks());
    sum_over_batch(sums);
    if (args.grad_input != nullptr) {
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
