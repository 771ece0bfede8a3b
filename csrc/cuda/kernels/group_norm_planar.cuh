// Contiguous GroupNorm. A line is a group, so one that fits in registers is read once.
#pragma once

#include "cuda/kernels/group_moments.cuh"
#include "cuda/walk/walk.cuh"

namespace normops::cuda {

template <class T>
struct PlanarGroupNorm : GroupMoments<T> {
  using S = Compute<T>;
  // A plane that is longer than any slice is cut down to one that still is.
  static constexpr int64_t kLongPlane = 1 << 18;

  SmallDivisor plane;

  PlanarGroupNorm(const GroupNormArgs& args, Standardizer<S>* groups)
      : GroupMoments<T>(args, groups),
        plane(static_cast<int>(smaller(args.problem.geometry.reduced, kLongPlane))) {}

  // Otherwise the wait for the parameters would begin only after the fold.
  template <class Slice>
  NORMOPS_KERNEL_CODE void prefetch(const Slice& slice) const {
    const int64_t member = slice.team > kWarp ? threadIdx.x : threadIdx.x & (slice.team - 1);
    if (member < this->tables.group_channels.value) {
      this->tables.prefetch(first_channel(slice.line) + member);
    }
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE Moments<S> fold(const Slice& slice, const Io& io) const {
    return fold_moments<S>(ThreadSlice<Slice, Io>{slice, io}, this->eps.least_square);
  }

  NORMOPS_KERNEL_CODE Standardizer<S> finish(Moments<S> state, int64_t /*group*/) const {
    return Standardizer<S>::of(state, this->eps);
  }

  NORMOPS_KERNEL_CODE Standardizer<S> recall(int64_t group) const {
    return this->tables.groups[group];
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const Io& io, Standardizer<S> group) const {
    const GroupTables<T>& tables = this->tables;
    const int64_t planes_before = tables.pixels.quotient(slice.first_row);
    const int64_t rows_left = (planes_before + 1) * tables.pixels.value - slice.first_row;

    // A thread's packs lie close together, so it keeps a channel's parameters while they serve.
    // It starts as if it came from the channel before the slice.
    int64_t channel = first_channel(slice.line) + planes_before - 1;
    int plane_end = static_cast<int>(smaller(rows_left, kLongPlane)) - plane.value;
    ChannelNorm<S> norm{group, 0, 0};
    io.write_packs(slice, [&](S(&values)[Io::kPack], Position first) {
      NORMOPS_UNROLL
      for (int i = 0; i < Io::kPack; ++i) {
        values[i] = io.source_at(first.after(i));
      }
      if (first.row + Io::kPack <= plane_end) {
        NORMOPS_UNROLL
        for (S& value : values) {
          value = norm.affine(value);
        }
      } else {
        // For each plane that the pack reaches into, which is seldom more than one.
        int planes = plane.quotient(larger(first.row, 0) - plane_end + plane.value);
#pragma unroll 1
        do {
          channel += planes;
          plane_end += planes * plane.value;
          planes = 1;
          norm = tables.norm(group, channel);
          map_inside(values, first.row - (plane_end - plane.value), plane.value,
                     [&](S x) { return norm.affine(x); });
        } while (plane_end < smaller(slice.rows, first.row + Io::kPack));
      }
      tables.activator.apply(values);
    });
  }

  NORMOPS_KERNEL_CODE int64_t first_channel(int64_t group) const {
    return this->tables.channels.remainder(group * this->tables.group_channels.value);
  }
};

// The same elements, with each group as one row.
inline Problem by_group(Problem problem) {
  const Geometry channels = problem.geometry;
  const bool has_gaps = problem.strides.has_gaps(channels);
  problem.geometry = {channels.lines(), channels.line_elements(), 1};
  if (has_gaps) {
    problem.strides.outer[0] = {problem.strides.outer[0].size / channels.span,
                                channels.line_elements()};
  } else {
    problem.strides = Strides::dense(problem.geometry);
  }
  return problem;
}

template <class T, class Result>
void normalize_planar(const GroupNormArgs& args) {
  using Op = PlanarGroupNorm<T>;
  using Io = Buffers<T, Result>;
  const Problem rows = by_group(args.problem);
  const Walk<RowKernel, Op, Io> walk(rows.geometry, Io(rows));
  if (!rows.result) {
    const Op op(args, nullptr);
    return merge_into<GroupMoments<T>>(op, walk.fold(op), rows.geometry.outer, walk.chunks());
  }
  if (!args.statistics_given && !walk.merges_apart()) {
    return walk.template run<GroupMoments<T>>(Op(args, nullptr));
  }
  const Scratch<Standardizer<Compute<T>>> groups(rows.geometry.outer);
  if (args.statistics_given) {
    find_given_standardizers(args, groups.get());
    walk.apply(Op(args, groups.get()), Turn::First);
  } else {
    walk.template run<GroupMoments<T>>(Op(args, groups.get()));
  }
}

}  // namespace normops::cuda
