#include "cuda/backend.h"
#include "cuda/kernels/group_sums.cuh"
#include "cuda/walk/walk.cuh"

namespace normops::cuda {
namespace {

// The two reads of a contiguous input and its gradient. A line is a channel.
template <class T>
struct GroupNormBackward : DevicePass {
  using S = Compute<T>;
  using State = GradientSums<S>;
  using Channel = ChannelGradient<T>;
  static constexpr bool kReadsGrad = true;
  static constexpr bool kRunsWhole = false;
  static constexpr int kMostThreads = kBlockThreads;  // reading twice, it gains nothing from more

  Channel channel;

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    return fold_with(channel.tables.norm_of_strand(slice.line), slice, io);
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold_with(ChannelNorm<S> norm, const Slice& slice, const Io& io) const {
    State sums{};
    channel.tables.activator.with_slope([&](const auto& through) {
      sums = slice.reduce(State{}, [&](State so_far, Position at) {
        const S x = io.source_at(at);
        return so_far.with(through(io.grad_at(at), norm.affine(x)), norm.group.standardized(x));
      });
    });
    return sums;
  }

  NORMOPS_KERNEL_CODE auto recall(int64_t line) const { return channel.recall(line); }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const Io& io,
                                 typename Channel::Entry entry) const {
    channel.tables.activator.with_slope([&](const auto& through) {
      io.write_steps(slice, [&](Position at) {
        const S x = io.source_at(at);
        return entry.norm.grad_input(x, through(io.grad_at(at), entry.norm.affine(x)), entry.terms);
      });
    });
  }
};

// One read, for a group that fits in registers. Its channels are a family of rows.
template <class T, class Io>
struct WholeGroupKernel {
  using S = Compute<T>;
  using Op = GroupNormBackward<T>;
  static constexpr int kMostThreads = kMostRowThreads;
  static constexpr int kLeastBlocks = 1;

  GroupTables<T> tables;
  GroupNormBackwardArgs args;
  Io io;
  RowPlan plan;
  GradientSums<S>* partials;  // [samples, channels]
  S* shifts;                  // [samples, groups]
  Op op{{}, {tables, nullptr}};
  SmallDivisor team{plan.team};
  Divisor blocks{plan.grid.cluster_blocks};
  int block_channels = static_cast<int>(divide_up(tables.group_channels.value, blocks.value));

  // These are found anew each time, which leaves the registers to the group.
  NORMOPS_KERNEL_CODE int group() const {
    return static_cast<int>(blocks.quotient(opaque(static_cast<int>(blockIdx.x))));
  }

  NORMOPS_KERNEL_CODE int rank() const {
    return static_cast<int>(blockIdx.x) - group() * plan.grid.cluster_blocks;
  }

  NORMOPS_KERNEL_CODE Seat seat() const {
    const int thread = opaque(static_cast<int>(threadIdx.x));
    const int place = team.quotient(thread);
    const int channel = rank() * block_channels + place;
    const bool exists = place < block_channels && channel < tables.group_channels.value;
    return {group() * tables.group_channels.value + (exists ? channel : 0), 0, exists,
            thread - place * plan.team, place * plan.team / kWarp};
  }

  NORMOPS_KERNEL_CODE void run() const {
    let_next_launch_start();
    const int cluster_blocks = plan.grid.cluster_blocks;
    if (cluster_blocks > 1) {
      announce_to_cluster();
    }
    using Held = Registers<Op, Io>;
    const auto find_slice = [&] { return typename Held::Slice(seat(), plan, tables.pixels.value); };
    const auto slice = find_slice();
    Held held(io, slice, find_slice);

    const GradientSums<S> sums = op.fold_with(own_norm(), slice, held);
    GradientSums<S> total{};
    if (const Seat own = seat(); own.leads()) {
      partials[own.line] = sums;
      total = sums.weighted(tables.weight_of(channel_of(own)), tables.share);
    }
    total = merge_team(total, static_cast<int>(blockDim.x));
    if (cluster_blocks > 1) {
      total = merge_stored(share_in_cluster(total, rank(), cluster_blocks), cluster_blocks);
    }
    total = effective_means(args, total);
    if (threadIdx.x == 0 && rank() == 0) {
      shifts[group()] = total.h;
    }
    if (io.result == nullptr) {
      return;
    }
    const auto terms =
        GroupGradient<S>::of(args, Line<T>{group()}, tables.groups[group()], total, tables.share);
    const auto lined_up = held.line_up(io, find_slice, /*was_folded=*/true);
    op.write(lined_up, held, {own_norm(), terms});
  }

  NORMOPS_KERNEL_CODE ChannelNorm<S> own_norm() const {
    return tables.norm(tables.groups[group()], channel_of(seat()));
  }

  NORMOPS_KERNEL_CODE int64_t channel_of(Seat own) const {
    return tables.channels.remainder(own.line);
  }
};

template <class T, class Grad>
void differentiate(const GroupNormBackwardArgs& args, void* groups) {
  using S = Compute<T>;
  using Op = GroupNormBackward<T>;
  using Io = Buffers<T, T, Grad>;
  const Geometry& geometry = args.problem.geometry;
  const Io io(args.problem);
  const GroupTables<T> tables(args.problem, args.norm, static_cast<Standardizer<S>*>(groups));

  const auto plan = plan_families(geometry, geometry.span, footprint_of<Op>(io), current_card());
  if (plan.has_value()) {
    const Scratch<GradientSums<S>> partials(geometry.outer);
    const Scratch<S> shifts(geometry.lines());
    launch(WholeGroupKernel<T, Io>{tables, args, io, *plan, partials.get(), shifts.get()},
           plan->grid);
    return GroupSums<T>::over_batch(args, tables, partials.get(), 1, shifts.get());
  }

  const Scratch<GroupGradient<S>> by_group(geometry.lines());
  const Op op{{}, {tables, by_group.get()}};
  const Walk<RowKernel, Op, Io> walk(geometry, io);
  GroupSums<T>::over_groups_and_batch(args, tables, walk.fold(op).get(), walk.chunks(),
                                      by_group.get());
  if (args.problem.result) {
    walk.apply(op);
  }
}

}  // namespace

template <>
void Backend::run(const GroupNormBackwardArgs& args) {
  const Problem& problem = args.problem;
  const Scratch<Standardizer<double>> groups(problem.geometry.lines());  // or the narrower kind
  find_standardizers(problem, args.norm.eps, args.statistics, args.statistics_given, groups.get());
  if (channels_are_last(problem)) {
    return differentiate_channels_last(args, groups.get());
  }
  with_dtypes(problem.source.dtype, problem.grad.dtype, [&](auto input, auto output) {
    differentiate<decltype(input), decltype(output)>(args, groups.get());
  });
}

}  // namespace normops::cuda
