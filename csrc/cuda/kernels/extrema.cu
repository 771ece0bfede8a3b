#include "core/states/maximum.h"
#include "cuda/backend.h"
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
struct Extrema : DevicePass {
  using S = Compute<T>;
  using State = Winners<S, int64_t, kEnds>;
  static constexpr bool kWrites = false;
  static constexpr bool kIsExact = true;

  ExtremeResult ends[2];

  // Within a slice, narrow indices do.
  using Local = Winners<S, IndexOf<S>, kEnds>;

  NORMOPS_KERNEL_CODE bool is_minimum(int end) const {
    return kEnds == 2 ? end == 0 : ends[0].is_minimum;
  }

  // Its own inverse.
  NORMOPS_KERNEL_CODE S oriented(S x, int end) const {
    return reinterpret<S>(to_bits(x) ^ (is_minimum(end) ? Format<S>::kSign : 0));
  }

  // If nothing beats -inf, the first element wins.
  static NORMOPS_KERNEL_CODE Local no_winners() {
    Local winners;
    NORMOPS_UNROLL
    for (int end = 0; end < kEnds; ++end) {
      winners.best[end] = {Peak<S>::none().value, 0};
    }
    return winners;
  }

  template <class Io>
  NORMOPS_KERNEL_CODE Local search(const TileSlice& slice, const Io& io) const {
    return slice.reduce(no_winners(), [&](Local winners, auto at) {
      NORMOPS_UNROLL
      for (int end = 0; end < kEnds; ++end) {
        winners.best[end] = winners.best[end].then(oriented(io.source_at(at), end), at.row);
      }
      return winners;
    });
  }

  // Following the index through every element would take longer than loading them. So a thread
  // finds its best pack by values alone, and then looks into that one.
  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE Local search(const Slice& slice, const Io& io) const {
    Local winners = no_winners();
    NORMOPS_UNROLL
    for (int end = 0; end < kEnds; ++end) {
      // A product need not keep a NaN's bits, and so can use a unit that is idle.
      const S sign = is_minimum(end) ? -1 : 1;
      const auto absorb = [&](S peak, Position at) {
        return larger_or_nan(peak, io.source_at(at) * sign);
      };
      IndexedMaximum<S, int> best{Peak<S>::none().value, slice.first};
      typename Io::Loaded best_pack = io.source_pack(0);
      slice.for_each_pack([&](int pack, int start) {
        const S peak = slice.fold_pack(pack, start, Peak<S>::none().value, absorb);
        best_pack = where_beats(peak, best.value, io.source_pack(pack), best_pack);
        best = best.then(peak, start);
      });
      NORMOPS_UNROLL
      for (int i = 0; i < Io::kPack; ++i) {
        const int row = best.index + i;
        const auto with = winners.best[end].then(oriented(widen(best_pack[i]), end), row);
        winners.best[end] = slice.holds(row) ? with : winners.best[end];
      }
    }
    return slice.merge_members(winners);
  }

  template <class Slice, class Io>
  NORMOPS_KERNEL_CODE State fold(const Slice& slice, const Io& io) const {
    const Local found = search(slice, io);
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
      static_cast<T*>(ends[end].values.data)[line] =
          narrow<T>(oriented(state.best[end].value, end));
      if (ends[end].indices != nullptr) {
        ends[end].indices[line] = state.best[end].index;
      }
    }
  }
};

template <class T, int kEnds>
void find_extrema(const ExtremaArgs& args) {
  const Extrema<T, kEnds> op{{}, {args.ends[0], args.ends[1]}};
  with_walk<Extrema<T, kEnds>>(args.problem.geometry, Buffers<T>(args.problem),
                               [&](const auto& walk) { walk.run(op); });
}

}  // namespace

template <>
void Backend::run(const ExtremaArgs& args) {
  with_dtype(args.problem.source.dtype, [&](auto element) {
    using T = decltype(element);
    return args.end_count == 2 ? find_extrema<T, 2>(args) : find_extrema<T, 1>(args);
  });
}

}  // namespace normops::cuda
