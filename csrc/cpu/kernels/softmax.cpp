#include "core/states/exp_sum.h"
#include "core/states/maximum.h"
#include "core/states/sums.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/walk/walk.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

// NaN need not survive here: it reaches the sum through exp.
template <class Slice, class Io, class V = typename Io::V>
NORMOPS_INLINE V maximum_of(const Slice& slice, const Io& io) {
  const auto absorb = [&](Peak<V> peak, Position at)
                          NORMOPS_BODY { return merge(peak, {io.source_at(at)}); };
  return slice.reduce(Peak<V>::lowest(), absorb).value;
}

template <class V>
struct Softmax : MapOp {
  static constexpr bool kHasShortcut = true;
  using State = ExpSum<V>;
  struct Factors {
    V maximum, scale;
  };

  template <class Slice, class Io>
  NORMOPS_INLINE State fold(const Slice& slice, const Io& io) const {
    const V maximum = maximum_of(slice, io);
    const V shift = finite_shift(maximum);
    const auto absorb = [&](Sum<V> sum, Position at) NORMOPS_BODY {
      io.prefetch_source(at, slice.ahead());
      return merge(sum, {exp_nonpositive(io.source_at(at) - shift)});
    };
    return {maximum, slice.reduce(Sum<V>{}, absorb).total - 1};
  }

  NORMOPS_INLINE Factors finish(State state) const { return {state.maximum, 1 / state.sum()}; }

  template <class Io>
  NORMOPS_INLINE V apply(Factors factors, const Io& io, Position at) const {
    return exp_nonpositive(io.source_at(at) - factors.maximum) * factors.scale;
  }

  // Keeps the exponentials on the stack instead of taking them twice.
  template <class Slice, class Io>
  NORMOPS_INLINE void map_whole(const Slice& slice, const Io& io) const {
    V powers[kRowSteps];
    const V maximum = maximum_of(slice, io);
    const auto absorb = [&](Sum<V> sum, Position at) NORMOPS_BODY {
      io.prefetch_source(at, slice.ahead());
      io.prefetch_result(at, 0);
      powers[at.step] = exp_nonpositive(io.source_at(at) - maximum);
      return merge(sum, {powers[at.step]});
    };
    const V scale = 1 / slice.reduce(Sum<V>{}, absorb).total;
    slice.for_each([&](Position at) NORMOPS_BODY { io.write(at, powers[at.step] * scale); });
  }
};

template <class V>
struct LogSoftmax : MapOp {
  using State = ExpSum<V>;
  struct Factors {
    V maximum, log_sum;
  };

  template <class Slice, class Io>
  NORMOPS_INLINE State fold(const Slice& slice, const Io& io) const {
    const V maximum = maximum_of(slice, io);
    const V shift = finite_shift(maximum);
    // The maxima are counted apart from the terms that they would swamp.
    const auto absorb = [&](SumPair<V> sums, Position at) NORMOPS_BODY {
      io.prefetch_source(at, slice.ahead());
      const V gap = io.source_at(at) - shift;
      return SumPair<V>{gap == 0 ? sums.first + 1 : sums.first,
                        gap == 0 ? sums.second : sums.second + exp_nonpositive(gap)};
    };
    const auto [maxima, others] = slice.reduce(SumPair<V>{}, absorb);
    return {maximum, (maxima - 1) + others};
  }

  NORMOPS_INLINE Factors finish(State state) const { return {state.maximum, state.log_sum()}; }

  template <class Io>
  NORMOPS_INLINE V apply(Factors factors, const Io& io, Position at) const {
    return (io.source_at(at) - factors.maximum) - factors.log_sum;
  }
};

}  // namespace

void softmax(const SoftmaxArgs& args) {
  with_softmax_dtypes(args, [&](auto input, auto output) {
    using V = VectorFor<decltype(input)>;
    const auto io = Buffers<decltype(input), decltype(output)>::from(args.buffers);
    if (args.logarithmic) {
      walk(args.buffers.geometry, io, LogSoftmax<V>{});
    } else {
      walk(args.buffers.geometry, io, Softmax<V>{});
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
