#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/group_affine.h"
#include "cpu/kernels/group_moments.h"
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
      measure(tiling_.chunk(unit, index), moments_of(workspace, index));
    };
    const auto finish = [&](int64_t unit, void* workspace) { finish_unit(unit, workspace); };
    const auto apply = [&](int64_t unit, int64_t index, void* workspace) {
      normalize(tiling_.chunk(unit, index), workspace);
    };
    const size_t bytes =
        moments_offset() + tiling_.chunks() * tiling_.unit_groups() * sizeof(Moments<double>);
    run_phases(tiling_.workload(geometry_.samples, bytes),
               {nullptr, args_.statistics_given ? nullptr : ChunkPhase(fold), finish,
                args_.output == nullptr ? nullptr : ChunkPhase(apply)});
  }

 private:
  using S = Compute<T>;
  using V = Vector<S>;
  // In a single slice, a chunk's pivot, divisions and calls took 15% of the time. A long chunk also
  // lets a large group be written from its end, which is still in cache.
  static constexpr int64_t kChunkSlices = kLongChunk / GroupTiling<T>::kSliceElements;

  static constexpr bool kRoundsRaised = std::is_same_v<T, BFloat16>;

  // The workspace holds whether the unit is plain, its ChannelAffine, and then moments by chunk
  // and group.
  static bool& is_plain_in(void* workspace) { return *static_cast<bool*>(workspace); }

  ChannelAffine<S> affine_of(void* workspace) const {
    return {static_cast<V*>(workspace) + 1, tiling_.unit_channels()};
  }

  size_t moments_offset() const {
    return sizeof(V) + ChannelAffine<S>::bytes_for(tiling_.unit_channels());
  }

  Moments<double>* moments_of(void* workspace, int64_t chunk) const {
    auto* first =
        reinterpret_cast<Moments<double>*>(static_cast<char*>(workspace) + moments_offset());
    return first + chunk * tiling_.unit_groups();
  }

  void measure(const GroupChunk& chunk, Moments<double>* groups) const {
    if (tiling_.groups_are_rows()) {
      const int64_t count = tiling_.unit_groups();
      RowMoments<T>(io_.source)
          .measure(chunk.offset, chunk.channels * chunk.pixels / count, count, groups);
    } else {
      InterleavedMoments<T>(io_.source, slices_, chunk.channels, geometry_.channels_per_group())
          .measure(chunk, groups);
    }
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
      const ChannelAffine<S> affine = affine_of(workspace);
      bool is_plain =
          affine.fill(args_.problem, tiling_.first_channel(unit), groups, mean, variance);
      if (kRoundsRaised && is_plain) {
        // Given statistics put no bound on the input.
        is_plain = args_.problem.activation == Activation::None && !args_.statistics_given &&
                   affine.raise(tiling_.unit_channels(), groups, variance);
      }
      is_plain_in(workspace) = is_plain;
    }
  }

  void normalize(const GroupChunk& chunk, void* workspace) const {
    const ChannelAffine<S> affine = affine_of(workspace);
    with_activation(args_.problem.activation, [&](auto activation) {
      // The others gain too little to pay for a second copy of their code.
      if constexpr (activation.value == Activation::None && kIsFloat32<V>) {
        if (is_plain_in(workspace)) {
          return write_plain(chunk, affine);
        }
      }
      write<activation.value>(chunk, affine);
    });
  }

  template <Activation kActivation>
  __attribute__((noinline)) void write(const GroupChunk chunk,
                                       const ChannelAffine<S> affine) const {
    using Io = GroupBuffers<T>;
    const auto formula_for = [affine](const auto& channels) NORMOPS_BODY {
      const V center = channels.read(affine.center());
      const V scale = channels.read(affine.scale());
      const V shift = channels.read(affine.shift());
      return [center, scale, shift](const Io& io, auto at) NORMOPS_BODY {
        return activate<kActivation>(multiply_add(io.source_at(at) - center, scale, shift));
      };
    };
    slices_.template write<kActivation>(chunk, Io{io_}, formula_for);
  }

  // The same bits in fewer instructions.
  __attribute__((noinline)) void write_plain(const GroupChunk chunk,
                                             const ChannelAffine<S> affine) const {
    using Io = Buffers<T, T, kRoundsRaised ? Rounding::Done : Rounding::Software>;
    const S* scales = kRoundsRaised ? affine.raised_scale() : affine.scale();
    const S* shifts = kRoundsRaised ? affine.raised_shift() : affine.shift();
    const auto formula_for = [scales, shifts](const auto& channels) NORMOPS_BODY {
      const V scale = channels.read(scales);
      const V shift = channels.read(shifts);
      return [scale, shift](const Io& io, auto at) NORMOPS_BODY {
        const V result = multiply_add(io.source_at(at), scale, shift);
        if constexpr (kRoundsRaised) {
          return round_raised(result);
        } else {
          return result;
        }
      };
    };
    const Io io{io_.source, nullptr, io_.result, io_.streams, io_.result_is_read, io_.ahead};
    slices_.template write<Activation::None, /*kHasFewParameters=*/true>(chunk, io, formula_for);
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
