#include "cuda/backend.h"
#include "cuda/kernels/layer_tables.cuh"
#include "cuda/walk/walk.cuh"

namespace normops::cuda {
namespace {

// Apart, so that both passes below share one merge kernel.
template <class T>
struct LineMoments : DevicePass {
  using S = Compute<T>;
  using State = Moments<S>;

  LayerTables<T> tables;
  Statistics<void> statistics;
  Standardizer<S>* by_line;  // null unless a launch of its own merges the lines' states

  NORMOPS_KERNEL_CODE void emit(State state, int64_t line) const {
    store_statistics(statistics, Line<T>{line}, state);
    if (by_line != nullptr) {
      by_line[line] = tables.standardizer_of(state);
    }
  }
};

// With kAdds, the residual comes in the gradient's place.
template <class T, bool kAdds>
struct LayerNorm : LineMoments<T> {
  using S = Compute<T>;
  static constexpr bool kReadsGrad = kAdds;
  static constexpr int kMostThreads = kLayerNormThreads;

  T* sum;  // aligned as the result is

  template <class Io>
  struct Normalized {
    using V = S;

    const Io& io;

    template <class At>
    NORMOPS_KERNEL_CODE S source_at(At at) const {
      return kAdds ? widen(narrow<T>(io.source_at(at) + io.grad_at(at))) : io.source_at(at);
    }
  };

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE Moments<S> fold(const Slice& slice, const Io& io) const {
    const Normalized<Io> values{io};
    return this->tables.moments_of(ThreadSlice<Slice, Normalized<Io>>{slice, values});
  }

  NORMOPS_KERNEL_CODE Standardizer<S> finish(Moments<S> state, int64_t /*line*/) const {
    return this->tables.standardizer_of(state);
  }

  NORMOPS_KERNEL_CODE Standardizer<S> recall(int64_t line) const { return this->by_line[line]; }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const Io& io, Standardizer<S> line) const {
    const LayerTables<T>& tables = this->tables;
    const int64_t index = tables.index_of(slice);
    io.write_packs(slice, [&](S(&values)[Io::kPack], auto first) {
      S weights[Io::kPack];
      S biases[Io::kPack];
      tables.load_weights(weights, index, first.row, slice.rows);
      tables.load_biases(biases, index, first.row, slice.rows);
      NORMOPS_UNROLL
      for (int i = 0; i < Io::kPack; ++i) {
        values[i] = Normalized<Io>{io}.source_at(first.after(i));
      }
      if constexpr (kAdds) {
        Pack<T, Io::kPack>::of(values).store(sum + slice.begin, first.row, slice.rows);
      }
      NORMOPS_UNROLL
      for (int i = 0; i < Io::kPack; ++i) {
        values[i] = line.affine(values[i], weights[i], biases[i]);
      }
      tables.activator.apply(values);
    });
  }
};

template <class T, bool kAdds, class Walk>
void normalize(const LayerNormArgs& args, const Walk& walk) {
  const Problem& problem = args.problem;
  const auto op_with = [&](Standardizer<Compute<T>>* by_line) {
    return LayerNorm<T, kAdds>{{{}, LayerTables<T>(args), args.statistics, by_line},
                               static_cast<T*>(problem.sum.data)};
  };
  if (!problem.result) {
    const auto op = op_with(nullptr);
    return merge_into<LineMoments<T>>(op, walk.fold(op), problem.geometry.lines(), walk.chunks());
  }
  walk.template run_with_table<Standardizer<Compute<T>>, LineMoments<T>>(op_with);
}

}  // namespace

template <>
void Backend::run(const LayerNormArgs& args) {
  Problem problem = args.problem;
  problem.grad = problem.addend;
  with_dtype(problem.source.dtype, [&](auto element) {
    using T = decltype(element);
    const Buffers<T> io(problem);
    if (problem.sum) {
      return normalize<T, true>(
          args, Walk<RowKernel, LayerNorm<T, true>, Buffers<T>>(problem.geometry, io));
    }
    with_walk<LayerNorm<T, false>>(problem.geometry, io,
                                   [&](const auto& walk) { normalize<T, false>(args, walk); });
  });
}

}  // namespace normops::cuda
