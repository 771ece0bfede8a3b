#include "core/states/moments.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/group_affine.h"
#include "cpu/kernels/group_slices.h"
#include "cpu/kernels/small_groups.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

template <class T>
class GroupNorm {
 public:
  explicit GroupNorm(const GroupNormArgs& args)
      : args_(args),
        geometry_(args.problem.geometry),
        tiling_(geometry_, kChunkSlices),
        slices_(geometry_),
        io_(tiling_.buffers(args.problem, nullptr, args.output)) {}

  void run() const {
    const auto fold = [&](int64_t unit, int64_t index, void* workspace) {
      const GroupChunk chunk = tiling_.chunk(unit, index);
      if (!tiling_.groups_are_rows()) {
        measure_interleaved_groups(chunk, moments_of(workspace, index));
      } else {
        measure_groups(chunk, moments_of(workspace, index));
      }
    };
    const auto finish = [&](int64_t unit, void* workspace) { finish_unit(unit, workspace); };
    const auto apply = [&](int64_t unit, int64_t index, void* workspace) {
      with_activation(args_.problem.activation, [&](auto activation) {
        normalize<activation.value>(unit, index, workspace);
      });
    };
    const size_t bytes = ChannelNorms<S>::kRows * tiling_.unit_channels() * sizeof(S) +
                         tiling_.chunks() * tiling_.unit_groups() * sizeof(Moments<double>);
    run_phases(tiling_.workload(geometry_.samples, bytes),
               {nullptr, args_.statistics_given ? nullptr : ChunkPhase(fold), finish,
                args_.output == nullptr ? nullptr : ChunkPhase(apply)});
  }

 private:
  using S = Compute<T>;
  using V = Vector<S>;
  static constexpr int64_t kSliceElements = GroupTiling<T>::kSliceElements;
  // With one, a chunk's pivot, divisions and calls took 15% of the time.
  static constexpr int64_t kChunkSlices = 4;
  // Their mean is typically a quarter of a deviation off, and 1.7 deviations would do.
  static constexpr int64_t kPivotElements = 16;

  // The workspace holds the unit's ChannelNorms, then moments by chunk and group.
  Moments<double>* moments_of(void* workspace, int64_t chunk) const {
    S* after_norms = static_cast<S*>(workspace) + ChannelNorms<S>::kRows * tiling_.unit_channels();
    return reinterpret_cast<Moments<double>*>(after_norms) + chunk * tiling_.unit_groups();
  }

  ChannelNorms<S> norms_of(void* workspace) const { return {workspace, tiling_.unit_channels()}; }

  void measure_groups(const GroupChunk& chunk, Moments<double>* groups) const {
    const int64_t count = tiling_.unit_groups();
    const int64_t length = chunk.channels * chunk.pixels / count;
    for_each_row_batch<V>(chunk.offset, length, length, count, RowBatch<V>::kMostLines,
                          [&](const RowBatch<V> batch, int64_t first)
                              NORMOPS_BODY { measure_batch(batch, groups + first); });
  }

  // Squares are summed around a pivot, which comes from the first few elements. If it proves too
  // far off, the second try has the true mean.
  NORMOPS_INLINE void measure_batch(const RowBatch<V> batch, Moments<double>* groups) const {
    constexpr int kLines = RowBatch<V>::kMostLines;
    constexpr int kLanes = kWidth<Doubles>;
    const RowBatch<V> leading = batch.part(0, kPivotElements);
    V pivots = sum_of(leading, io_) * (1 / static_cast<S>(leading.length));
    for (int attempt = 0; attempt < 2; ++attempt) {
      SumPair<Doubles> totals[kLines / kLanes]{};
      for (int64_t begin = 0; begin < batch.length; begin += kSliceElements) {
        const auto sums = sum_slice(pivots, batch, begin);
        unrolled<kLines / kLanes>([&](int part) NORMOPS_BODY {
          totals[part] =
              merge(totals[part], {doubles_of(sums.first, part), doubles_of(sums.second, part)});
        });
      }
      bool accurate = true;
      unrolled<kLines / kLanes>([&](int part) NORMOPS_BODY {
        const auto [sum, squares] = totals[part];
        const auto moments = Moments<Doubles>::around(doubles_of(pivots, part),
                                                      splat<Doubles>(batch.length), sum, squares);
        unrolled<kLanes>([&](int lane) NORMOPS_BODY {
          if (part * kLanes + lane < batch.lines) {
            groups[part * kLanes + lane] = lane_of(moments, lane);
          }
        });
        const auto kept = is_accurate(moments, squares);
        if (!all_lanes(kept)) {
          accurate = false;
          for (int lane = 0; lane < kLanes; ++lane) {
            if (kept[lane] == 0) {
              pivots[part * kLanes + lane] = static_cast<S>(moments.mean()[lane]);
            }
          }
        }
      });
      if (accurate) {
        return;
      }
    }
  }

  // Inside the loops above, GCC keeps a running sum on the stack, and the pass takes twice as long.
  __attribute__((noinline)) SumPair<V> sum_slice(V pivots, const RowBatch<V>& batch,
                                                 int64_t begin) const {
    return sums_around(pivots, batch.part(begin, kSliceElements).prefetching(),
                       GroupBuffers<T>{io_});
  }

  // Whether the variance lost at most two bits to cancellation, given the sum that was rounded.
  template <class Total>
  static NORMOPS_INLINE auto is_accurate(const Moments<Total>& moments, Total squares) {
    return squares < INFINITY && squares <= 4 * moments.count * moments.variance;
  }

  // As measure_batch does, with a pivot for each channel.
  void measure_interleaved_groups(const GroupChunk& chunk, Moments<double>* groups) const {
    const Scratch scratch(3 * chunk.channels * sizeof(S));
    S* pivots = scratch.as<S>();
    S* sums = pivots + chunk.channels;
    S* squares = sums + chunk.channels;
    std::fill_n(pivots, 3 * chunk.channels, S{});

    GroupChunk leading = chunk;
    leading.pixels = smaller(chunk.pixels, kColumnRows);
    const S share = S{1} / static_cast<S>(leading.pixels);
    slices_.for_each_interleaved(
        leading, [&](const auto& slice, const auto& channels)
                     NORMOPS_BODY { channels.add_to(pivots, sum_of(slice, io_) * share); });
    for (int attempt = 0; attempt < 2; ++attempt) {
      const GroupBuffers<T> io = io_;
      slices_.for_each_interleaved(
          chunk, [&](const auto& slice, const auto& channels) NORMOPS_BODY {
            const SumPair<V> around = sums_around(channels.read(pivots), slice, io);
            channels.add_to(sums, around.first);
            channels.add_to(squares, around.second);
          });
      if (join_channels(chunk, pivots, sums, squares, groups)) {
        return;
      }
      for (int64_t channel = 0; channel < chunk.channels; ++channel) {
        pivots[channel] += sums[channel] / static_cast<S>(chunk.pixels);
      }
      std::fill_n(sums, 2 * chunk.channels, S{});
    }
  }

  // Moves each channel's sums to a pivot that its whole group shares. Returns whether every group
  // is accurate.
  bool join_channels(const GroupChunk& chunk, const S* pivots, const S* sums, const S* squares,
                     Moments<double>* groups) const {
    const int64_t size = geometry_.channels_per_group();
    const auto pixels = static_cast<double>(chunk.pixels);
    bool accurate = true;
    for (int64_t first = 0; first < chunk.channels; first += size, ++groups) {
      const auto [pivot_sum, rounded_squares] =
          sum_over_channels<SumPair>(first, size, [&](const auto& read) NORMOPS_BODY {
            return SumPair<decltype(read(pivots))>{read(pivots), read(squares)};
          });
      const double pivot = pivot_sum / static_cast<double>(size);
      const auto [sum, added_squares] =
          sum_over_channels<SumPair>(first, size, [&](const auto& read) NORMOPS_BODY {
            const auto shift = read(pivots) - pivot;
            const auto moved_sum = read(sums) + pixels * shift;
            return SumPair<decltype(read(sums))>{moved_sum, shift * (read(sums) + moved_sum)};
          });
      *groups = Moments<double>::around(pivot, pixels * size, sum, rounded_squares + added_squares);
      accurate = accurate && is_accurate(*groups, rounded_squares);
    }
    return accurate;
  }

  void finish_unit(int64_t unit, void* workspace) const {
    const int64_t groups = tiling_.unit_groups();
    S* mean = static_cast<S*>(args_.mean) + unit * groups;
    S* variance = static_cast<S*>(args_.variance) + unit * groups;
    if (!args_.statistics_given) {
      merge_pairwise(moments_of(workspace, 0), tiling_.chunks(), groups);
      for (int64_t group = 0; group < groups; ++group) {
        const Moments<double>& moments = moments_of(workspace, 0)[group];
        mean[group] = static_cast<S>(moments.mean());
        variance[group] = static_cast<S>(moments.variance);
      }
    }
    if (args_.output != nullptr) {
      norms_of(workspace).fill(args_.problem, tiling_.first_channel(unit), groups, mean, variance);
    }
  }

  template <Activation kActivation>
  void normalize(int64_t unit, int64_t index, void* workspace) const {
    const GroupChunk chunk = tiling_.chunk(unit, index);
    const ChannelNorms<S> norms = norms_of(workspace);
    const GroupBuffers<T> io = io_;
    slices_.template write<kActivation>(chunk, io, [&](const auto& channels) NORMOPS_BODY {
      const auto norm = norms.of(channels).template with<kActivation>();
      return [&io, norm](auto at) NORMOPS_BODY { return norm.forward(io.source_at(at)); };
    });
  }

  const GroupNormArgs& args_;
  GroupGeometry geometry_;
  GroupTiling<T> tiling_;
  GroupSlices<T> slices_;
  GroupBuffers<T> io_;
};

}  // namespace

void group_norm(const GroupNormArgs& args) {
  with_dtype(args.problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (has_small_groups(args.problem.geometry)) {
      SmallGroups<T>(args.problem).forward(args);
    } else {
      GroupNorm<T>(args).run();
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
