#include "core/elementary.h"
#include "core/states/sums.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/walk/walk.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

// From the output y: y * (grad - sum(y * grad)), or grad - exp(y) * sum(grad) for log_softmax.
template <class V, bool kLogarithmic>
struct SoftmaxBackward : MapOp {
  using State = Sum<V>;
  using Factors = Sum<V>;

  template <class Slice, class Io>
  NORMOPS_INLINE State fold(const Slice& slice, const Io& io) const {
    return slice.reduce(State{}, [&](State sum, Position at) NORMOPS_BODY {
      return State{kLogarithmic ? sum.total + io.grad_at(at)
                                : multiply_add(io.source_at(at), io.grad_at(at), sum.total)};
    });
  }

  NORMOPS_INLINE Factors finish(State sum) const { return sum; }

  template <class Io>
  NORMOPS_INLINE V apply(Factors sum, const Io& io, Position at) const {
    const V y = io.source_at(at);
    return kLogarithmic ? multiply_add(exp_nonpositive(y), -sum.total, io.grad_at(at))
                        : y * (io.grad_at(at) - sum.total);
  }
};

}  // namespace

void softmax_backward(const SoftmaxArgs& args) {
  with_softmax_dtypes(args, [&](auto input, auto output) {
    with_flag(args.logarithmic, [&](auto logarithmic) {
      walk(args.buffers.geometry, Buffers<decltype(output), decltype(input)>::from(args.buffers),
           SoftmaxBackward<VectorFor<decltype(input)>, logarithmic.value>{});
    });
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
