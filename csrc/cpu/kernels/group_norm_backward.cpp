#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/group_affine.h"
#include "cpu/kernels/small_groups.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

template <class T>
class GroupNormBackward {
 public:
  explicit GroupNormBackward(const GroupNormBackwardArgs& args)
      : args_(args),
        geometry_(args.problem.geometry),
        tiling_(geometry_, /*chunk_slices=*/1),
        parameters_(args.problem),
        io_(tiling_.buffers(args.problem, args.grad_output, args.grad_input)) {}

  // Leaves the sums of each of these samples' channels in `totals`.
  void run_wave(int64_t first_sample, int64_t samples, ChannelTotals* totals) const {
    const int64_t first_unit = first_sample * tiling_.units_per_sample();
    const int64_t channels = tiling_.unit_channels();
    const auto prepare = [&](int64_t unit, void* workspace) {
      const int64_t group = (first_unit + unit) * tiling_.unit_groups();
      norms_of(unit, workspace)
          .spread(args_.problem, tiling_.unit_groups(), static_cast<const S*>(args_.mean) + group,
                  static_cast<const S*>(args_.variance) + group);
      std::fill_n(band_sums(workspace, 0), kBandRows * tiling_.bands() * channels, S{});
    };
    const auto fold = [&](int64_t unit, int64_t index, void* workspace) {
      with_activation(args_.problem.activation, [&](auto activation) {
        sum_channels<activation.value>(first_unit + unit, index, workspace);
      });
    };
    const auto finish = [&](int64_t unit, void* workspace) {
      finish_unit(first_unit + unit, workspace, totals + unit * channels);
    };
    const auto apply = [&](int64_t unit, int64_t index, void* workspace) {
      with_activation(args_.problem.activation, [&](auto activation) {
        write_grad_input<activation.value>(first_unit + unit, index, workspace);
      });
    };
    const size_t bytes = (kFirstBand + kBandRows * tiling_.bands()) * channels * sizeof(S);
    run_phases(tiling_.workload(samples, bytes),
               {prepare, fold, finish, io_.result == nullptr ? nullptr : ChunkPhase(apply)});
  }

 private:
  using S = Compute<T>;
  using V = Vector<S>;

  // The workspace is a table with a column for each of the unit's channels, and these rows.
  enum Row : uint8_t { kMean, kInverseDeviation, kSlope, kOffset, kFirstBand };
  static constexpr int64_t kBandRows = 3;

  S* row(void* workspace, int64_t index) const {
    return static_cast<S*>(workspace) + index * tiling_.unit_channels();
  }

  // The sums of g; those of g h and of h are the next rows.
  S* band_sums(void* workspace, int64_t band) const {
    return row(workspace, kFirstBand + kBandRows * band);
  }

  ChannelNorms<S> norms_of(int64_t unit, void* workspace) const {
    const int64_t first = tiling_.first_channel(unit);
    return {row(workspace, kMean), row(workspace, kInverseDeviation), parameters_.weight() + first,
            parameters_.bias() + first};
  }

  // Otherwise rounding the mean shifts h by a tenth of the tolerance at most. Its sum, which would
  // cost 6% of a training step, can then be taken as 0.
  bool is_far_from_zero(const ChannelNorms<S>& norms) const {
    constexpr S kDeviations = 16;
    const int64_t size = geometry_.channels_per_group();
    for (int64_t first = 0; first < tiling_.unit_channels(); first += size) {
      if (std::abs(norms.mean[first]) * norms.inverse_deviation[first] > kDeviations) {
        return true;
      }
    }
    return false;
  }

  template <Activation kActivation>
  void sum_channels(int64_t unit, int64_t index, void* workspace) const {
    const GroupBuffers<T> io = io_;
    const GroupChunk chunk = tiling_.chunk(unit, index);
    const ChannelNorms<S> norms = norms_of(unit, workspace);
    S* g = band_sums(workspace, chunk.band);
    S* gh = g + tiling_.unit_channels();
    S* h = gh + tiling_.unit_channels();
    const bool needs_h = is_far_from_zero(norms);
    const auto add = [&](const auto& slice, const auto& channels) NORMOPS_BODY {
      const auto norm = norms.template of<kActivation>(channels);
      const auto absorb = [&](GradientSums<V> sums, Position at) NORMOPS_BODY {
        return norm.accumulate(sums, io.source_at(at), io.grad_at(at));
      };
      // sums.h goes unused, so that the compiler drops it from this loop.
      const auto sums = slice.prefetching().reduce(GradientSums<V>{}, absorb);
      channels.add_to(g, sums.g);
      channels.add_to(gh, sums.gh);
      if (needs_h) {
        const auto absorb_h = [&](Sum<V> sum, Position at) NORMOPS_BODY {
          return merge(sum, {norm.standardized(io.source_at(at))});
        };
        channels.add_to(h, slice.reduce(Sum<V>{}, absorb_h).total);
      }
    };
    tiling_.template for_each_slice<kCrowdedRows>(chunk, add);
  }

  void finish_unit(int64_t unit, void* workspace, ChannelTotals* totals) const {
    const int64_t channels = tiling_.unit_channels();
    std::fill_n(totals, channels, ChannelTotals{});
    for (int64_t band = 0; band < tiling_.bands(); ++band) {
      const S* sums = band_sums(workspace, band);
      for (int64_t channel = 0; channel < channels; ++channel) {
        totals[channel] = merge(totals[channel], {sums[channel], sums[channels + channel],
                                                  sums[2 * channels + channel]});
      }
    }

    const ChannelNorms<S> norms = norms_of(unit, workspace);
    const int64_t size = geometry_.channels_per_group();
    int64_t group = unit * tiling_.unit_groups();
    for (int64_t first = 0; first < channels; first += size, ++group) {
      const ChannelTotals weighted = weighted_totals(totals + first, size, norms.weight + first);
      const auto terms =
          group_gradient<S, double>(args_, group, weighted, norms.inverse_deviation[first]);
      std::fill_n(row(workspace, kSlope) + first, size, terms.slope);
      std::fill_n(row(workspace, kOffset) + first, size, terms.offset);
    }
  }

  template <Activation kActivation>
  void write_grad_input(int64_t unit, int64_t index, void* workspace) const {
    const GroupBuffers<T> io = io_;
    const ChannelNorms<S> norms = norms_of(unit, workspace);
    const S* slopes = row(workspace, kSlope);
    const S* offsets = row(workspace, kOffset);
    const auto value_for = [&](const auto& channels) NORMOPS_BODY {
      const auto norm = norms.template of<kActivation>(channels);
      const GroupGradient<V> terms{channels.read(slopes), channels.read(offsets)};
      return [&io, norm, terms](Position at)
                 NORMOPS_BODY { return norm.backward(io.source_at(at), io.grad_at(at), terms); };
    };
    tiling_.template write<kActivation, kCrowdedRows>(tiling_.chunk(unit, index), io, value_for);
  }

  const GroupNormBackwardArgs& args_;
  GroupGeometry geometry_;
  GroupTiling<T> tiling_;
  AffineParameters<S> parameters_;
  GroupBuffers<T> io_;
};

void write_parameter_grad(ChannelVector<void> grad, int64_t channels, const ChannelTotals* totals,
                          double ChannelTotals::* sum) {
  if (grad.data == nullptr) {
    return;
  }
  with_dtype(grad.dtype, [&](auto element) {
    using Parameter = decltype(element);
    const Scratch scratch(channels * sizeof(Compute<Parameter>));
    auto* values = scratch.as<Compute<Parameter>>();
    for (int64_t channel = 0; channel < channels; ++channel) {
      values[channel] = static_cast<Compute<Parameter>>(totals[channel].*sum);
    }
    convert(static_cast<Parameter*>(grad.data), values, channels);
  });
}

// Samples are taken in waves, whose sums are then added up in sample order. That is deterministic
// without keeping sums for the whole batch.
void run_in_waves(const GroupNormBackwardArgs& args,
                  FunctionRef<int64_t /*first_sample*/, int64_t /*samples*/, ChannelTotals*> run) {
  constexpr int64_t kWaveChannels = 32768;
  const GroupGeometry& geometry = args.problem.geometry;
  const int64_t channels = geometry.channels;
  const int64_t wave_samples = smaller(geometry.samples, divide_up(kWaveChannels, channels));
  const Scratch scratch((1 + wave_samples) * channels * sizeof(ChannelTotals));
  auto* batch = scratch.as<ChannelTotals>();
  ChannelTotals* wave = batch + channels;
  std::fill_n(batch, channels, ChannelTotals{});
  for (int64_t first = 0; first < geometry.samples; first += wave_samples) {
    const int64_t samples = smaller(wave_samples, geometry.samples - first);
    run(first, samples, wave);
    merge_pairwise(wave, samples, channels);
    for (int64_t channel = 0; channel < channels; ++channel) {
      batch[channel] = merge(batch[channel], wave[channel]);
    }
  }
  write_parameter_grad(args.grad_bias, channels, batch, &ChannelTotals::g);
  write_parameter_grad(args.grad_weight, channels, batch, &ChannelTotals::gh);
}

}  // namespace

void group_norm_backward(const GroupNormBackwardArgs& args) {
  with_dtype(args.problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (has_small_groups(args.problem.geometry)) {
      const SmallGroups<T> kernel(args.problem);
      run_in_waves(args, [&](auto... wave) { kernel.backward(args, wave...); });
    } else {
      const GroupNormBackward<T> kernel(args);
      run_in_waves(args, [&](auto... wave) { kernel.run_wave(wave...); });
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
