#include "core/maps/l2_normalize.h"

#include "cpu/kernels/entry_points.h"
#include "cpu/walk/walk.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

template <bool kBackward>
void run(const L2NormalizeArgs& args) {
  with_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    walk<LightMapLengths<T, kBackward>>(
        args.buffers.geometry, Buffers<T>::from(args.buffers),
        L2Normalize<VectorFor<T>, kBackward>{{}, NormFloor<Compute<T>>(args.eps)});
  });
}

}  // namespace

void l2_normalize(const L2NormalizeArgs& args) { run<false>(args); }

void l2_normalize_backward(const L2NormalizeArgs& args) { run<true>(args); }

}  // namespace normops::cpu::NORMOPS_ISA
