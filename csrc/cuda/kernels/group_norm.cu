#include "core/states/moments.h"
#include "cuda/entry_points.h"
#include "cuda/kernels/group_channels.cuh"

namespace normops::cuda {
namespace {

// What both layouts share: a slice's moments, and storing a group's.
template <class T>
struct GroupMoments : Pass {
  using S = Compute<T>;
  using State = Moments<S>;

  GroupTables<T> tables;
  S* mean;
  S* variance;

  explicit GroupMoments(const GroupNormArgs& args)
      : tables(args.problem, args.mean, args.variance),
        mean(static_cast<S*>(args.mean)),
        variance(static_cast<S*>(args.variance)) {}

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    const auto count = static_cast<S>(slice.rows);
    const S pivot = sum_of(slice, io) / count;
    const SumPair<S> sums = sums_around(pivot, slice, io);
    return State::around(pivot, count, sums.first, sums.second);
  }

  NORMOPS_KERNEL_CODE void emit(State state, int64_t group) const {
    mean[group] = state.mean();
    variance[group] = state.variance;
  }
};

// A line is a group, so one that fits in registers is read once.
template <class T, Activation kActivation>
struct PlanarGroupNorm : GroupMoments<T> {
  using S = Compute<T>;
  // A plane that is longer than any slice is cut down to one that still is.
  static constexpr int64_t kLongPlane = 1 << 18;

  SmallDivisor plane;

  explicit PlanarGroupNorm(const GroupNormArgs& args)
      : GroupMoments<T>(args),
        plane(static_cast<int>(smaller(args.problem.geometry.pixels, kLongPlane))) {}

  NORMOPS_KERNEL_CODE GroupScale<S> finish(Moments<S> state) const {
    return {state.mean(), inverse_deviation(state.variance, this->tables.eps)};
  }

  NORMOPS_KERNEL_CODE GroupScale<S> recall(int64_t group) const {
    return this->tables.scale_of(group);
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const Io& io, GroupScale<S> scale) const {
    const GroupTables<T>& tables = this->tables;
    const int64_t planes_before = tables.pixels.quotient(slice.first_row);
    const int64_t first_channel =
        tables.channels.remainder(slice.line * tables.group_channels.value) + planes_before;
    const int64_t rows_left = (planes_before + 1) * tables.pixels.value - slice.first_row;
    const int rows_before = plane.value - static_cast<int>(smaller(rows_left, kLongPlane));

    io.write_packs(slice, [&](S(&values)[Io::kPack], Position first) {
      NORMOPS_UNROLL
      for (int i = 0; i < Io::kPack; ++i) {
        values[i] = io.source_at({first.step + i, first.row + i});
      }
      // For each plane that the pack reaches into, which is seldom more than one.
      int planes = plane.quotient(rows_before + larger(first.row, 0));
      int start = rows_before + first.row - planes * plane.value;  // of the pack, in the plane
#pragma unroll 1
      do {
        const auto affine = tables.template norm<Activation::None>(scale, first_channel + planes);
        map_inside(values, start, plane.value, [&](S x) { return affine.forward(x); });
        start -= plane.value;
        ++planes;
      } while (-start < smaller(slice.rows - first.row, Io::kPack));
      NORMOPS_UNROLL
      for (S& value : values) {
        value = activate<kActivation>(value);
      }
    });
  }
};

// A line is a channel. The merge between the two reads joins the channels of each group.
template <class T, Activation kActivation>
struct ChannelsLastGroupNorm : GroupMoments<T> {
  using Norm = ChannelNorm<kActivation, Compute<T>>;
  using GroupMoments<T>::GroupMoments;
  static constexpr bool kRunsWhole = false;

  NORMOPS_KERNEL_CODE Norm recall(int64_t line) const {
    return this->tables.template norm_of_line<kActivation>(line);
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const Io& io, Norm norm) const {
    io.write_steps(slice, [&](auto at) { return norm.forward(io.source_at(at)); });
  }
};

template <template <class, class> class Kernel, class T, class Op>
void run_layout(const GroupNormArgs& args, const Geometry& geometry, const Op& op) {
  const Walk<Kernel, Op, Buffers<T>> walk(
      geometry, Buffers<T>({geometry, args.problem.input, nullptr, args.output}));
  if (Op::kRunsWhole && walk.chunks() == 1 && !args.statistics_given && args.output != nullptr) {
    return walk.whole(op);
  }
  if (!args.statistics_given) {
    // As the base class, so that all activations and both layouts share one merge kernel.
    const int64_t groups = args.problem.geometry.samples * args.problem.geometry.groups;
    merge_into<GroupMoments<T>>(op, walk.fold(op), groups, walk.lines() / groups * walk.chunks());
  }
  if (args.output != nullptr) {
    walk.apply(op);
  }
}

template <class T, Activation kActivation>
void normalize(const GroupNormArgs& args) {
  const GroupGeometry& shape = args.problem.geometry;
  if (shape.channels_last && shape.pixels > 1) {
    run_layout<ColumnKernel, T>(args, by_channel(shape),
                                ChannelsLastGroupNorm<T, kActivation>(args));
  } else {
    run_layout<RowKernel, T>(args, {shape.samples * shape.groups, shape.group_elements(), 1},
                             PlanarGroupNorm<T, kActivation>(args));
  }
}

}  // namespace

void group_norm(const GroupNormArgs& args) {
  with_dtype(args.problem.dtype, [&](auto element) {
    using T = decltype(element);
    with_activation(args.problem.activation,
                    [&](auto activation) { normalize<T, decltype(activation)::value>(args); });
  });
}

}  // namespace normops::cuda
