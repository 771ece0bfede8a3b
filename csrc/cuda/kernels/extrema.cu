#include "core/states/maximum.h"
#include "cuda/entry_points.h"
#include "cuda/walk/walk.cuh"

namespace normops::cuda {
namespace {

template <class S, class Index, int kEnds>
struct Winners {
  IndexedMaximum<S, Index> best[kEnds];
};

template <class S, class Index, int kEnds>
NORMOPS_KERNEL_CODE Winners<S, Index, kEnds> merge(Winners<S, Index, kEnds> a,
                                                   Winners<S, Index, kEnds> b) {
  NORMOPS_UNROLL
  for (int end = 0; end < kEnds; ++end) {
    a.best[end] = normops::merge(a.best[end], b.best[end]);
  }
  return a;
}

// Indices are tracked whether or not they are wanted, which halves the number of kernels.
template <class T, int kEnds>
struct Extrema : Pass {
  using S = Compute<T>;
  using State = Winners<S, int64_t, kEnds>;
  static constexpr bool kMaps = false;

  ExtremeResult ends[2];

  // Its own inverse.
  NORMOPS_KERNEL_CODE S oriented(S x, int end) const {
    return reinterpret<S>(to_bits(x) ^ (ends[end].is_minimum ? Format<S>::kSign : 0));
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    // Within a slice, narrow indices do. If nothing beats -inf, the first element wins.
    using Local = Winners<S, IndexOf<S>, kEnds>;
    Local first;
    NORMOPS_UNROLL
    for (int end = 0; end < kEnds; ++end) {
      first.best[end] = {Peak<S>::lowest().value, 0};
    }
    const Local found = slice.reduce(first, [&](Local winners, auto at) {
      NORMOPS_UNROLL
      for (int end = 0; end < kEnds; ++end) {
        winners.best[end] = winners.best[end].then(oriented(io.source_at(at), end), at.row);
      }
      return winners;
    });
    State state;
    NORMOPS_UNROLL
    for (int end = 0; end < kEnds; ++end) {
      state.best[end] = {found.best[end].value, slice.first_row + found.best[end].index};
    }
    return state;
  }

  NORMOPS_KERNEL_CODE void emit(State state, int64_t line) const {
    NORMOPS_UNROLL
    for (int end = 0; end < kEnds; ++end) {
      static_cast<T*>(ends[end].values)[line] = narrow<T>(oriented(state.best[end].value, end));
      if (ends[end].indices != nullptr) {
        ends[end].indices[line] = state.best[end].index;
      }
    }
  }
};

template <class T, int kEnds>
void find_extrema(const ExtremaArgs& args) {
  const Extrema<T, kEnds> op{{}, {args.ends[0], args.ends[1]}};
  with_walk<Extrema<T, kEnds>>(args.geometry,
                               Buffers<T>({args.geometry, args.input, nullptr, nullptr}),
                               [&](const auto& walk) { walk.run(op); });
}

}  // namespace

void extrema(const ExtremaArgs& args) {
  with_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    return args.end_count == 2 ? find_extrema<T, 2>(args) : find_extrema<T, 1>(args);
  });
}

}  // namespace normops::cuda
