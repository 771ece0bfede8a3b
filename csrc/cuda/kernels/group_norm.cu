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
  using GroupMoments<T>::GroupMoments;

  NORMOPS_KERNEL_CODE GroupScale<S> finish(Moments<S> state) const {
    return {state.mean(), inverse_deviation(state.variance, this->tables.eps)};
  }

  NORMOPS_KERNEL_CODE GroupScale<S> recall(int64_t group) const {
    return this->tables.scale_of(group);
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const Io& io, GroupScale<S> scale) const {
    const GroupTables<T>& tables = this->tables;
    // From here on 32 bits do: planes longer than any slice are cut down to one that still is.
    constexpr int64_t kLongPlane = 1 << 30;
    const int64_t pixels = tables.pixels.value;
    const int64_t planes_before = tables.pixels.quotient(slice.first_row);
    const int64_t first_channel =
        tables.channels.remainder(slice.line * tables.group_channels.value) + planes_before;
    const auto plane = static_cast<unsigned>(smaller(pixels, kLongPlane));
    const auto rows_before =
        plane -
        static_cast<unsigned>(smaller((planes_before + 1) * pixels - slice.first_row, kLongPlane));

    // A thread's rows ascend, so it looks up parameters only when it enters a new plane.
    ChannelNorm<kActivation, S> norm(0, 0, 0, 0);
    int plane_end = 0;
    io.write_steps(slice, [&](Position at) {
      if (at.row >= plane_end && at.row < slice.rows) {
        const unsigned planes = (rows_before + at.row) / plane;
        plane_end = static_cast<int>((planes + 1) * plane - rows_before);
        norm = tables.template norm<kActivation>(scale, first_channel + planes);
      }
      return norm.forward(io.source_at(at));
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

}  // namespace

// With a full 32 registers of data, it spills on sm_90. 16-bit data stays packed, and takes fewer.
template <class T, Activation kActivation>
inline constexpr int kSparedPacks<PlanarGroupNorm<T, kActivation>> = sizeof(T) > 2 ? 1 : 0;

namespace {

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
