#include "cuda/kernels/group_sums.cuh"
#include "cuda/walk/strands.cuh"

namespace normops::cuda {
namespace {

template <class T, class Io>
struct StrandSumsKernel {
  using S = Compute<T>;
  static constexpr int kMostThreads = kBlockThreads;
  static constexpr int kLeastBlocks = 2;

  GroupTables<T> tables;
  Strands<Io> strands;
  GradientSums<S>* partials;

  NORMOPS_KERNEL_CODE void run() const {
    let_next_launch_start();
    Strand<Io, true> strand(strands, Phase::Fold);
    ChannelNorm<S> norms[Io::kPack];
    strand.look_up(norms, [&](int64_t line) { return tables.norm_of_strand(line); });
    GradientSums<S> sums[Io::kPack]{};
    strand.visit_rows([&](int64_t /*row*/, S(&x)[Io::kPack], S(&grads)[Io::kPack]) {
      tables.activator.undo(grads, [&](int i) { return norms[i].affine(x[i]); });
      NORMOPS_UNROLL
      for (int i = 0; i < Io::kPack; ++i) {
        sums[i] = sums[i].with(grads[i], norms[i].group.standardized(x[i]));
      }
    });
    strand.sum_over_team(sums);
    strand.store_states(partials, [&](int column) { return sums[column]; });
  }
};

template <class T, class Grad>
void differentiate(const GroupNormBackwardArgs& args, void* groups) {
  using S = Compute<T>;
  using Io = Buffers<T, T, Grad>;
  using Kernel = StrandSumsKernel<T, Io>;
  const Geometry& geometry = args.problem.geometry;
  const Io io(args.problem);
  const GroupTables<T> tables(args.problem, args.norm, static_cast<Standardizer<S>*>(groups));

  const Strands<Io> strands{io, geometry, plan_summing_strands(geometry, Io::kPack)};
  const Scratch<GradientSums<S>> partials(geometry.strands() * strands.plan.chunks);
  const Scratch<GroupGradient<S>> by_group(geometry.lines());
  launch(Kernel{tables, strands, partials.get()},
         strands.grid(sizeof(ChannelNorm<S>), sizeof(GradientSums<S>)));
  GroupSums<T>::over_groups_and_batch(args, tables, partials.get(), strands.plan.chunks,
                                      by_group.get());
  if (args.problem.result) {
    write_strands(ChannelGradient<T>{tables, by_group.get()}, geometry, io, Turn::Follows);
  }
}

}  // namespace

void differentiate_channels_last(const GroupNormBackwardArgs& args, void* groups) {
  with_dtypes(args.problem.source.dtype, args.problem.grad.dtype, [&](auto input, auto output) {
    differentiate<decltype(input), decltype(output)>(args, groups);
  });
}

}  // namespace normops::cuda
