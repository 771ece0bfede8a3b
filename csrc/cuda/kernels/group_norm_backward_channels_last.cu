#include "cuda/kernels/group_sums.cuh"
#include "cuda/walk/strands.cuh"

namespace normops::cuda {
namespace {

template <class T, Activation kActivation, class Io>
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
    strand.visit_all([&](int column, S x, S grad) {
      sums[column] = add_gradient<kActivation>(sums[column], norms[column], x, grad, tables.ramp);
    });
    strand.sum_over_team(sums);
    strand.store_states(partials, [&](int column) { return sums[column]; });
  }
};

template <class T, class Grad, Activation kActivation>
void differentiate(const GroupNormBackwardArgs& args, void* groups) {
  using S = Compute<T>;
  using Io = Buffers<T, T, Grad>;
  using Kernel = StrandSumsKernel<T, kActivation, Io>;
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
    write_strands(ChannelGradient<T, kActivation>{tables, by_group.get()}, geometry, io,
                  Turn::Follows);
  }
}

}  // namespace

void differentiate_channels_last(const GroupNormBackwardArgs& args, void* groups) {
  with_types_and_activation(
      args.problem, args.problem.grad, args.norm, [&](auto input, auto output, auto activation) {
        differentiate<decltype(input), decltype(output), decltype(activation)::value>(args, groups);
      });
}

}  // namespace normops::cuda
