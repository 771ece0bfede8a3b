// GroupNorm with channels last. A line is a channel, and the merge between the two reads joins the
// channels of each group.
#pragma once

#include "cuda/kernels/group_moments.cuh"
#include "cuda/walk/strands.cuh"

namespace normops::cuda {

template <class T>
struct StrandMomentsKernel {
  using S = Compute<T>;
  static constexpr int kMostThreads = kBlockThreads;
  static constexpr int kLeastBlocks = 2;

  using OwnStrand = Strand<Buffers<T>, false>;
  static constexpr int kPack = kPerQuad<T>;

  Strands<Buffers<T>> strands;
  Moments<S>* partials;
  S least_square;

  // As fold_moments, for a pack of columns. A second round is the rare one that needs scales.
  NORMOPS_KERNEL_CODE void run() const {
    let_next_launch_start();
    S scales[kPack];
    NORMOPS_UNROLL
    for (S& scale : scales) {
      scale = 1;
    }
#pragma unroll 1
    for (bool is_last = false;; is_last = true) {
      const unsigned unfit = measure(scales);
      if (is_last || __syncthreads_and(unfit == 0) != 0) {
        return;
      }
      OwnStrand strand(strands, Phase::Fold);
      Peak<S> peaks[kPack]{};
      strand.visit_all([&](int column, S x, S /*grad*/) {
        peaks[column] = merge(peaks[column], {magnitude(x)});
      });
      strand.sum_over_team(peaks);
      NORMOPS_UNROLL
      for (int column = 0; column < kPack; ++column) {
        scales[column] = (unfit >> column & 1) != 0 ? unit_scale(peaks[column].value) : 1;
      }
    }
  }

  // Stores the states, and returns a bit for each column whose own is not well scaled.
  NORMOPS_KERNEL_CODE unsigned measure(const S (&scales)[kPack]) const {
    OwnStrand strand(strands, Phase::Fold);
    // The first batch is at least an eighth of the chunk, so its mean is within three deviations
    // of the chunk's. That is near enough to sum around.
    Sum<S> pivots[kPack]{};
    strand.visit_batch([&](int column, S x, S /*grad*/) {
      pivots[column].total = multiply_add(x, scales[column], pivots[column].total);
    });
    strand.sum_over_team(pivots);
    const S share = 1 / static_cast<S>(strand.first_rows());
    NORMOPS_UNROLL
    for (Sum<S>& pivot : pivots) {
      pivot.total = Moments<S>::pivot_near(pivot.total * share);
    }

    SumPair<S> sums[kPack]{};
    strand.visit_all([&](int column, S x, S /*grad*/) {
      sums[column] =
          add_with_square(sums[column], multiply_add(x, scales[column], -pivots[column].total));
    });
    strand.sum_over_team(sums);
    const auto rows = static_cast<S>(strand.rows());
    strand.store_states(partials, [&](int column) {
      return Moments<S>::around(pivots[column].total, scales[column], rows, sums[column]);
    });
    unsigned unfit = 0;
    NORMOPS_UNROLL
    for (int column = 0; column < kPack; ++column) {
      // The squares' sum is near enough to their mean for this, and needs no division.
      const Moments<S> rough{rows, pivots[column].total, 0, sums[column].second, 1};
      unfit |= column < strand.columns() && !rough.is_well_scaled(least_square) ? 1U << column : 0;
    }
    return unfit;
  }
};

template <class T>
struct NormalizeChannel {
  using S = Compute<T>;
  using Entry = ChannelNorm<S>;
  static constexpr bool kReadsGrad = false;

  GroupTables<T> tables;

  NORMOPS_KERNEL_CODE Entry recall(int64_t line) const { return tables.norm_of_strand(line); }

  template <int kSize, class EntryOf>
  NORMOPS_KERNEL_CODE void apply(S (&values)[kSize], S (& /*grads*/)[kSize],
                                 const EntryOf& entry_of) const {
    NORMOPS_UNROLL
    for (int i = 0; i < kSize; ++i) {
      values[i] = entry_of(i).affine(values[i]);
    }
    tables.activator.apply(values);
  }
};

template <class T, class Result>
void normalize_channels_last(const GroupNormArgs& args) {
  using S = Compute<T>;
  const Problem& problem = args.problem;
  const Geometry& geometry = problem.geometry;
  const Scratch<Standardizer<S>> groups(geometry.lines());
  const GroupMoments<T> moments(args, groups.get());
  if (args.statistics_given) {
    find_given_standardizers(args, groups.get());
  } else {
    const Strands<Buffers<T>> strands{Buffers<T>({geometry, problem.strides, problem.source}),
                                      geometry, plan_summing_strands(geometry, kPerQuad<T>)};
    const Scratch<Moments<S>> partials(geometry.strands() * strands.plan.chunks);
    launch(StrandMomentsKernel<T>{strands, partials.get(), moments.eps.least_square},
           strands.grid(0, sizeof(SumPair<S>)));
    merge_into(moments, partials, geometry.lines(), geometry.span * strands.plan.chunks);
  }
  if (problem.result) {
    write_strands(NormalizeChannel<T>{moments.tables}, geometry, Buffers<T, Result>(problem),
                  args.statistics_given ? Turn::First : Turn::Follows);
  }
}

}  // namespace normops::cuda
