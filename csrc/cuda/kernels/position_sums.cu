// The gradients of the parameters of LayerNorm and RMSNorm. One launch reads the input and the
// gradient again, and leaves [samples, positions, chunks] sums. A merge adds those up in double.
#include "cuda/kernels/layer_tables.cuh"
#include "cuda/walk/strands.cuh"

namespace normops::cuda {
namespace {

template <class S>
struct Parameters {
  S weight, bias;
};

// For rows: a thread owns a pack of positions, and runs down the lines.
template <class T>
struct SumDownRowsKernel {
  using S = Compute<T>;
  static constexpr int kMostThreads = kBlockThreads;
  static constexpr int kLeastBlocks = 2;
  static constexpr int kPack = kPerQuad<T>;

  LayerTables<T> tables;
  Strands<Buffers<T>> strands;
  const Recentered<S>* by_line;
  SumPair<S>* partials;

  NORMOPS_KERNEL_CODE void run() const {
    let_next_launch_start();
    Strand<Buffers<T>, true, /*kHasRowGaps=*/true> strand(strands, Phase::Fold);
    Parameters<S> own[kPack]{};
    if (tables.activator.exists()) {
      strand.look_up(own, [&](int64_t index) {
        return Parameters<S>{tables.weight_at(index), tables.bias_at(index)};
      });
    }
    SumPair<S> sums[kPack]{};
    strand.visit_rows([&](int64_t row, S(&x)[kPack], S(&g)[kPack]) {
      const Recentered<S> recentered = by_line[row];
      tables.activator.undo(
          g, [&](int i) { return recentered.line.affine(x[i], own[i].weight, own[i].bias); });
      NORMOPS_UNROLL
      for (int i = 0; i < kPack; ++i) {
        sums[i] = recentered.add(sums[i], x[i], g[i]);
      }
    });
    strand.sum_over_team(sums);
    strand.store_states(partials, [&](int column) { return sums[column]; });
  }
};

// For columns: a thread owns a pack of lines, and its warp sums one position after another.
template <class T>
struct SumAcrossColumnsKernel {
  using S = Compute<T>;
  static constexpr int kMostThreads = kBlockThreads;
  static constexpr int kLeastBlocks = 2;
  static constexpr int kPack = kPerQuad<T>;
  // For each warp, over which it reuses what it knows of the lines.
  static constexpr int kPositions = 16;

  LayerTables<T> tables;
  Buffers<T> io;
  Geometry geometry;
  int64_t samples;
  const Recentered<S>* by_line;
  SumPair<S>* partials = nullptr;
  int64_t sample_outer = geometry.outer / samples;
  Divisor packs{divide_up(geometry.inner, kPack)};
  Divisor chunks{divide_up(sample_outer * packs.value, kWarp)};
  Divisor bands{divide_up(geometry.reduced, kPositions)};

  Grid grid() const {
    const int64_t warps = samples * bands.value * chunks.value;
    return {Regime::Other, divide_up(warps, kBlockThreads / kWarp), kBlockThreads, 0};
  }

  NORMOPS_KERNEL_CODE void run() const {
    let_next_launch_start();
    const int64_t warp = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) / kWarp;
    const int64_t sample = bands.quotient(chunks.quotient(warp));
    if (sample >= samples) {
      return;
    }
    const int64_t chunk = chunks.remainder(warp);
    const int64_t track = chunk * kWarp + threadIdx.x % kWarp;
    const bool exists = packs.quotient(track) < sample_outer;
    const int64_t outer = sample * sample_outer + (exists ? packs.quotient(track) : 0);
    const int64_t column = packs.remainder(track) * kPack;
    const auto columns = static_cast<int>(smaller<int64_t>(kPack, geometry.inner - column));
    Recentered<S> lines[kPack];
    NORMOPS_UNROLL
    for (int i = 0; i < kPack; ++i) {
      lines[i] = by_line[outer * geometry.inner + column + smaller(i, columns - 1)];
    }

    const int64_t first = bands.remainder(chunks.quotient(warp)) * kPositions;
#pragma unroll 1
    for (int64_t step = first; step < smaller(first + kPositions, geometry.reduced); ++step) {
      const int64_t dense = (outer * geometry.reduced + step) * geometry.inner;
      const int64_t row = io.gaps.exist ? io.gaps.offset_of(outer, step) : dense;
      const auto x = Pack<T, kPack>::load_anywhere(io.source, row + column);
      S g[kPack];
      Pack<T, kPack>::load_anywhere(io.grad, dense + column).widen_into(g);
      const int64_t index = sample * geometry.reduced + step;
      const Parameters<S> own{tables.weight_at(index), tables.bias_at(index)};
      tables.activator.undo(
          g, [&](int i) { return lines[i].line.affine(widen(x[i]), own.weight, own.bias); });
      SumPair<S> sums{};
      NORMOPS_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const SumPair<S> with = lines[i].add(sums, widen(x[i]), g[i]);
        sums = exists && i < columns ? with : sums;
      }
      sums = merge_lanes(sums, kWarp);
      if (threadIdx.x % kWarp == 0) {
        partials[index * chunks.value + chunk] = sums;
      }
    }
  }
};

template <class T>
struct SumOverChunks {
  using S = Compute<T>;
  using State = SumPair<double>;

  const SumPair<S>* partials;
  int64_t chunks;
  Output<Role::PerPosition> grad_weight, grad_bias;

  NORMOPS_KERNEL_CODE State partial(int64_t index, int64_t chunk) const {
    const SumPair<S> part = partials[index * chunks + chunk];
    return {part.first, part.second};
  }

  NORMOPS_KERNEL_CODE void emit(State totals, int64_t index) const {
    store_at<T>(grad_bias, index, static_cast<S>(totals.first));
    store_at<T>(grad_weight, index, static_cast<S>(totals.second));
  }
};

template <class T>
void sum_positions_of(const LayerNormBackwardArgs& args, const Recentered<Compute<T>>* lines) {
  using S = Compute<T>;
  const Problem& problem = args.problem;
  const Geometry& geometry = problem.geometry;
  const int64_t positions = problem.samples * geometry.reduced;
  const auto sum_with = [&](auto kernel, const Grid& grid, int64_t chunks) {
    const Scratch<SumPair<S>> partials(positions * chunks);
    kernel.partials = partials.get();
    launch(kernel, grid);
    launch_merge(SumOverChunks<T>{partials.get(), chunks, args.grad_weight, args.grad_bias},
                 positions, chunks);
  };
  const LayerTables<T> tables(args);
  const Buffers<T> io(problem);
  if (geometry.inner > 1) {
    const SumAcrossColumnsKernel<T> kernel{tables, io, geometry, problem.samples, lines};
    return sum_with(kernel, kernel.grid(), kernel.chunks.value);
  }
  const Geometry down{problem.samples, problem.sample_strands(), geometry.reduced};
  const Strands<Buffers<T>> strands{io, down, plan_summing_strands(down, kPerQuad<T>)};
  sum_with(SumDownRowsKernel<T>{tables, strands, lines, nullptr},
           strands.grid(sizeof(Parameters<S>), sizeof(SumPair<S>)), strands.plan.chunks);
}

}  // namespace

void sum_positions(const LayerNormBackwardArgs& args, const void* by_line) {
  with_dtype(args.problem.source.dtype, [&](auto element) {
    using T = decltype(element);
    sum_positions_of<T>(args, static_cast<const Recentered<Compute<T>>*>(by_line));
  });
}

}  // namespace normops::cuda
