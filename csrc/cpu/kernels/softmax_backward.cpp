#include "core/states/exp_sum.h"
#include "core/states/sums.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/walk/walk.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

// From the output y: y * (grad - sum(y * grad)), or grad - exp(y) * sum(grad) for log_softmax.
template <class T, bool kLogarithmic>
struct SoftmaxBackward : MapOp {
  using V = VectorFor<T>;
  using State = SumPair<V>;  // the sum in the formula, and that of y
  using Factors = V;
  static constexpr bool kRenormalizes = !kLogarithmic && sizeof(T) == 2;

  template <class Slice, class Io>
  NORMOPS_INLINE State fold(const Slice& slice, const Io& io) const {
    return slice.reduce(State{}, [&](State sums, Position at) NORMOPS_BODY {
      if constexpr (kLogarithmic) {
        return State{sums.first + io.grad_at(at), V{}};
      } else {
        const V y = io.source_at(at);
        return State{multiply_add(y, io.grad_at(at), sums.first),
                     kRenormalizes ? sums.second + y : V{}};
      }
    });
  }

  NORMOPS_INLINE V finish(State sums) const {
    return kRenormalizes ? renormalized(sums.first, sums.second) : sums.first;
  }

  template <class Io>
  NORMOPS_INLINE V apply(V sum, const Io& io, Position at) const {
    const V y = io.source_at(at);
    return kLogarithmic ? multiply_add(exp_nonpositive(y), -sum, io.grad_at(at))
                        : y * (io.grad_at(at) - sum);
  }
};

}  // namespace

void softmax_backward(const SoftmaxArgs& args) {
  with_softmax_dtypes(args, [&](auto input, auto output) {
    with_flag(args.logarithmic, [&](auto logarithmic) {
      walk(args.buffers.geometry, Buffers<decltype(output), decltype(input)>::from(args.buffers),
           SoftmaxBackward<decltype(output), logarithmic.value>{});
    });
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
