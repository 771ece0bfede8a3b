#include "core/states/maximum.h"
#include "core/states/square_sum.h"
#include "core/states/sums.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/walk/walk.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

template <class V, bool kBackward>
struct L2Normalize : MapOp {
  using State = SquareSum<V>;
  using Factors = NormDivisor<V>;

  NormFloor<ScalarOf<V>> floor;

  // Ordinary values need no scale, so that is tried first.
  template <class Slice, class Io>
  NORMOPS_INLINE State fold(const Slice& slice, const Io& io) const {
    const State unscaled = sum_squares(slice, io, splat<V>(1));
    return all(is_well_scaled(unscaled.squares)) ? unscaled : rescale(slice, io, unscaled.squares);
  }

  NORMOPS_INLINE Factors finish(State state) const { return norm_divisor(state, floor); }

  template <class Io>
  NORMOPS_INLINE V apply(Factors divisor, const Io& io, Position at) const {
    return kBackward ? divisor.backward(io.source_at(at), io.grad_at(at))
                     : divisor.forward(io.source_at(at));
  }

  template <class Slice, class Io>
  static NORMOPS_INLINE State sum_squares(const Slice& slice, const Io& io, V scale) {
    const auto absorb = [&](SumPair<V> sums, Position at) NORMOPS_BODY {
      const V x = io.source_at(at) * scale;
      return SumPair<V>{multiply_add(x, x, sums.first),
                        kBackward ? multiply_add(x, io.grad_at(at), sums.second) : V{}};
    };
    const auto [squares, dot] = slice.reduce(SumPair<V>{}, absorb);
    return {scale, squares, kBackward ? dot : V{}};
  }

  // Lanes that were fine keep their scale of 1: they may be other samples of the batch.
  template <class Slice, class Io>
  static __attribute__((noinline)) State rescale(Slice slice, Io io, V unscaled_squares) {
    const auto absorb = [&](Peak<V> peak, Position at)
                            NORMOPS_BODY { return merge(peak, {magnitude(io.source_at(at))}); };
    const V scale = unit_scale(slice.reduce(Peak<V>{}, absorb).value);
    return sum_squares(slice, io, is_well_scaled(unscaled_squares) ? splat<V>(1) : scale);
  }
};

template <bool kBackward>
void run(const L2NormalizeArgs& args) {
  with_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    walk(args.buffers.geometry, Buffers<T>::from(args.buffers),
         L2Normalize<VectorFor<T>, kBackward>{{}, NormFloor<Compute<T>>(args.eps)});
  });
}

}  // namespace

void l2_normalize(const L2NormalizeArgs& args) { run<false>(args); }

void l2_normalize_backward(const L2NormalizeArgs& args) { run<true>(args); }

}  // namespace normops::cpu::NORMOPS_ISA
