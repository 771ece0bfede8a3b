#include "core/maps/l2_normalize.h"
#include "cuda/entry_points.h"
#include "cuda/walk/walk.cuh"

namespace normops::cuda {
namespace {

template <bool kBackward>
void run_l2(const L2NormalizeArgs& args) {
  with_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    walk_map<T, T>(args.buffers,
                   L2Normalize<Compute<T>, kBackward>{{}, NormFloor<Compute<T>>(args.eps)});
  });
}

}  // namespace

void l2_normalize(const L2NormalizeArgs& args) { run_l2<false>(args); }

void l2_normalize_backward(const L2NormalizeArgs& args) { run_l2<true>(args); }

}  // namespace normops::cuda
