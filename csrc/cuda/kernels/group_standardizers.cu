#include "cuda/kernels/group_channels.cuh"
#include "cuda/walk/team.cuh"

namespace normops::cuda {
namespace {

// A thread takes a group. The rare one that must be measured again takes the whole block.
template <class T>
struct StandardizerKernel {
  using S = Compute<T>;
  static constexpr int kMostThreads = kBlockThreads;
  static constexpr int kLeastBlocks = 2;

  Buffers<T> io;
  Geometry geometry;
  Epsilon<S> eps;
  Statistics<const void> statistics;
  bool is_given;
  Standardizer<S>* groups;
  int64_t count = geometry.lines();
  Divisor inner{geometry.inner}, run_length{geometry.inner == 1 ? geometry.reduced : geometry.span};

  NORMOPS_KERNEL_CODE bool is_lost(int64_t group) const {
    return group < count && !is_given &&
           eps.must_measure_again(Line<T>{group}.load(statistics.variance, 0));
  }

  // Element i of a group, in the order of memory.
  NORMOPS_KERNEL_CODE double element(int64_t group, int64_t i) const {
    const int64_t across = run_length.quotient(i);
    const int64_t along = i - across * run_length.value;
    const int64_t strand = group * geometry.span + (geometry.inner == 1 ? across : along);
    const int64_t step = geometry.inner == 1 ? along : across;
    return widen(
        io.source.data[io.gaps.offset_of(inner.quotient(strand), step) + inner.remainder(strand)]);
  }

  template <class State, class Absorb>
  NORMOPS_KERNEL_CODE State reduce(int64_t group, State state, const Absorb& absorb) const {
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < geometry.line_elements(); i += kBlockThreads) {
      state = absorb(state, element(group, i));
    }
    return merge_team(state, kBlockThreads);
  }

  // In double, which bears sums of any length.
  NORMOPS_KERNEL_CODE Moments<S> measure(int64_t group) const {
    const auto size = static_cast<double>(geometry.line_elements());
    const auto peak = reduce(group, Peak<double>{}, [](Peak<double> so_far, double x) {
      return merge(so_far, {magnitude(x)});
    });
    const S scale = unit_scale(static_cast<S>(peak.value));
    const auto sum = reduce(group, Sum<double>{}, [&](Sum<double> so_far, double x) {
      return merge(so_far, {x * scale});
    });
    const auto pivot = static_cast<S>(sum.total / size);
    const auto sums = reduce(group, SumPair<double>{}, [&](SumPair<double> so_far, double x) {
      return add_with_square(so_far, x * scale - pivot);
    });
    const auto wide = Moments<double>::around(pivot, scale, size, sums);
    return {S{}, pivot, static_cast<S>(wide.offset), static_cast<S>(wide.variance), scale};
  }

  NORMOPS_KERNEL_CODE void run() const {
    const int64_t first = int64_t{blockIdx.x} * kBlockThreads;
    const int64_t own = first + threadIdx.x;
    Moments<S> moments = load_statistics<S>(statistics, Line<T>{smaller(own, count - 1)});
    if (__syncthreads_and(!is_lost(own)) == 0) {
#pragma unroll 1
      for (int64_t group = first; group < first + kBlockThreads; ++group) {
        if (is_lost(group)) {
          const Moments<S> measured = measure(group);
          if (group == own) {
            moments = measured;
          }
        }
      }
    }
    if (own < count) {
      groups[own] = Standardizer<S>::of(moments, eps);
    }
  }
};

}  // namespace

void find_standardizers(const Problem& problem, double eps, Statistics<const void> statistics,
                        bool given, void* groups) {
  with_dtype(problem.source.dtype, [&](auto element) {
    using T = decltype(element);
    using S = Compute<T>;
    launch(StandardizerKernel<T>{Buffers<T>(problem), problem.geometry, Epsilon<S>(eps), statistics,
                                 given, static_cast<Standardizer<S>*>(groups)},
           {Regime::Other, divide_up(problem.geometry.lines(), kBlockThreads), kBlockThreads,
            kRowSharedBytes});
  });
}

}  // namespace normops::cuda
