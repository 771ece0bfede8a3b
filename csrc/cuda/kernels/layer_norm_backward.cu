#include <optional>

#include "cuda/backend.h"
#include "cuda/kernels/layer_tables.cuh"
#include "cuda/walk/walk.cuh"

namespace normops::cuda {

template <>
void Backend::run(const LayerNormArgs& args);

namespace {

// The input's gradient. It leaves a table of the lines for the launch that sums the parameters'.
template <class T>
struct LayerNormBackward : DevicePass {
  using S = Compute<T>;
  using State = LineSums<S>;
  static constexpr bool kReadsGrad = true;
  static constexpr int kMostThreads = kLayerNormThreads;

  LayerTables<T> tables;
  Statistics<void> measured;  // unless each slice is a whole line
  Source<T> addend;
  Recentered<S>* recentered;  // null if no parameter's gradient is wanted
  LineGradient<S>* by_line;   // null unless a launch of its own merges the lines' states

  // With the gradient at the activation's input.
  template <class Io>
  struct Elements {
    S x[Io::kPack], grad[Io::kPack], weight[Io::kPack];
  };

  template <class Io, class At>
  NORMOPS_KERNEL_CODE auto elements_at(const Io& io, At first, int64_t index, int rows,
                                       Standardizer<S> line) const {
    Elements<Io> own;
    tables.load_weights(own.weight, index, first.row, rows);
    NORMOPS_UNROLL
    for (int i = 0; i < Io::kPack; ++i) {
      own.x[i] = io.source_at(first.after(i));
      own.grad[i] = io.grad_at(first.after(i));
    }
    if (tables.activator.exists()) {
      S biases[Io::kPack];
      tables.load_biases(biases, index, first.row, rows);
      tables.activator.undo(own.grad,
                            [&](int i) { return line.affine(own.x[i], own.weight[i], biases[i]); });
    }
    return own;
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    const Standardizer<S> line = tables.standardizer_of(
        measured.mean ? load_statistics<S>(measured, Line<T>{slice.line})
                      : tables.moments_of(ThreadSlice<Slice, Io>{slice, io}));
    const int64_t index = tables.index_of(slice);
    return {line, slice.reduce_packs(
                      GradientSums<S>{},
                      [&](auto first) { return elements_at(io, first, index, slice.rows, line); },
                      [&](GradientSums<S> sums, const Elements<Io>& own, int i) {
                        return sums.with(own.grad[i] * own.weight[i], line.standardized(own.x[i]));
                      })};
  }

  NORMOPS_KERNEL_CODE void emit(State state, int64_t line) const {
    if (recentered != nullptr) {
      recentered[line] = finish(state, line);
    }
    if (by_line != nullptr) {
      by_line[line] = finish(state, line);
    }
  }

  NORMOPS_KERNEL_CODE LineGradient<S> finish(State state, int64_t /*line*/) const {
    return tables.gradient_of(state);
  }

  NORMOPS_KERNEL_CODE LineGradient<S> recall(int64_t line) const { return by_line[line]; }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE void write(const Slice& slice, const Io& io, LineGradient<S> gradient) const {
    const int64_t index = tables.index_of(slice);
    io.write_packs(slice, [&](S(&values)[Io::kPack], auto first) {
      const auto own = elements_at(io, first, index, slice.rows, gradient.line);
      NORMOPS_UNROLL
      for (int i = 0; i < Io::kPack; ++i) {
        values[i] = gradient.grad_input(own.x[i], own.grad[i], own.weight[i]);
      }
      if constexpr (Io::kPack > 1) {
        if (addend.data != nullptr) {
          const auto more = Pack<T, Io::kPack>::load_anywhere(addend, slice.begin + first.row);
          NORMOPS_UNROLL
          for (int i = 0; i < Io::kPack; ++i) {
            values[i] += widen(more[i]);
          }
        }
      }
    });
  }
};

template <class T, class Walk>
void differentiate(const LayerNormBackwardArgs& args, const Walk& walk) {
  using S = Compute<T>;
  const Geometry& geometry = args.problem.geometry;
  std::optional<Scratch<S>> values;
  Statistics<void> measured{};
  if (walk.chunks() > 1) {
    const LayerNormArgs first = measuring(args, values.emplace(3 * geometry.lines()).get());
    Backend::run(first);
    measured = first.statistics;
  }
  std::optional<Scratch<Recentered<S>>> table;
  Recentered<S>* recentered =
      args.grad_weight || args.grad_bias ? table.emplace(geometry.lines()).get() : nullptr;
  const Source<T> addend{static_cast<const T*>(args.problem.addend.data), geometry.elements()};
  walk.template run_with_table<LineGradient<S>>([&](LineGradient<S>* by_line) {
    return LayerNormBackward<T>{{}, LayerTables<T>(args), measured, addend, recentered, by_line};
  });
  if (recentered != nullptr) {
    sum_positions(args, recentered);
  }
}

}  // namespace

template <>
void Backend::run(const LayerNormBackwardArgs& args) {
  const Problem& problem = args.problem;
  with_dtype(problem.source.dtype, [&](auto element) {
    using T = decltype(element);
    using Op = LayerNormBackward<T>;
    const Buffers<T> io(problem);
    const auto run = [&](const auto& walk) { differentiate<T>(args, walk); };
    if (problem.addend) {
      return run(Walk<RowKernel, Op, Buffers<T>>(problem.geometry, io));
    }
    with_walk<Op>(problem.geometry, io, run);
  });
}

}  // namespace normops::cuda
