#include "core/states/maximum.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/walk/walk.h"

namespace normops::cpu::NORMOPS_ISA {
namespace {

// The maxima of one or two ends, and beside them any NaN that was met.
template <class V, int kEnds>
struct Bounds {
  V peak[kEnds];
  V nan;

  NORMOPS_INLINE V value(int end) const { return nan == nan ? peak[end] : nan; }
};

template <class V, int kEnds>
NORMOPS_INLINE Bounds<V, kEnds> merge(Bounds<V, kEnds> a, Bounds<V, kEnds> b) {
  for (int end = 0; end < kEnds; ++end) {
    a.peak[end] = larger(a.peak[end], b.peak[end]);
  }
  a.nan = b.nan == b.nan ? a.nan : b.nan;
  return a;
}

// Index lanes are as narrow as value lanes, so the bits from kEpochShift up are kept apart.
// Slices start at multiples of a power of two that they do not exceed: each is in one epoch.
constexpr int kEpochShift = 30;

template <class V, int kEnds>
struct Winners {
  IndexedMaximum<V> best[kEnds];
  IndexOf<V> epoch[kEnds];
};

template <class V, int kEnds>
NORMOPS_INLINE Winners<V, kEnds> merge(Winners<V, kEnds> earlier, Winners<V, kEnds> later) {
  for (int end = 0; end < kEnds; ++end) {
    const IndexedMaximum<V> challenger = later.best[end];
    earlier.epoch[end] = where_beats(challenger.value, earlier.best[end].value, later.epoch[end],
                                     earlier.epoch[end]);
    earlier.best[end] = earlier.best[end].then(challenger.value, challenger.index);
  }
  return earlier;
}

template <class T, int kEnds>
struct Extrema : ReduceOp {
  using V = VectorFor<T>;
  using State = Bounds<V, kEnds>;

  const ExtremeResult* ends;
  BitsOf<V> sign[kEnds]{};

  explicit Extrema(const ExtremeResult* results) : ends(results) {
    for (int end = 0; end < kEnds; ++end) {
      sign[end] += ends[end].is_minimum ? Format<V>::kSign : 0;
    }
  }

  // Its own inverse.
  NORMOPS_INLINE V oriented(V x, int end) const { return reinterpret<V>(to_bits(x) ^ sign[end]); }

  template <class Slice, class Io>
  NORMOPS_INLINE State fold(const Slice& slice, const Io& io) const {
    const auto of_one = [&](V x) NORMOPS_BODY {
      State single{{}, x};
      for (int end = 0; end < kEnds; ++end) {
        single.peak[end] = oriented(x, end);
      }
      return single;
    };
    State empty{};
    for (V& peak : empty.peak) {
      peak = Peak<V>::lowest().value;
    }
    return slice.reduce(empty, [&](State bounds, Position at) NORMOPS_BODY {
      return merge(bounds, of_one(io.source_at(at)));
    });
  }

  NORMOPS_INLINE void emit(const State& bounds, Slots slots) const {
    for (int end = 0; end < kEnds; ++end) {
      emit_values(end, bounds.nan == bounds.nan ? oriented(bounds.peak[end], end) : bounds.nan,
                  slots);
    }
  }

  NORMOPS_INLINE void emit_values(int end, V values, Slots slots) const {
    T* first = static_cast<T*>(ends[end].values) + slots.first;
    if (slots.stride == 1) {
      return store(first, values, slots.lanes);
    }
    T elements[kWidth<V>];
    store(elements, values);
    for (int lane = 0; lane < slots.lanes; ++lane) {
      std::memcpy(first + lane * slots.stride, elements + lane, sizeof(T));
    }
  }
};

template <class T, int kEnds>
struct IndexedExtrema : Extrema<T, kEnds> {
  using Base = Extrema<T, kEnds>;
  using Base::Base;
  using V = VectorFor<T>;
  using State = Winners<V, kEnds>;
  // Vectors in a block: the price of merging lanes once more, against that of locating in it.
  static constexpr int64_t kBlockSteps = 32;

  template <class Io>
  NORMOPS_INLINE State fold(const ColumnSlice<V>& slice, const Io& io) const {
    State winners;
    for (int end = 0; end < kEnds; ++end) {
      locate(winners, end, slice, io);
    }
    return winners;
  }

  // Values alone are cheaper to track, so indices are sought only in the block that won.
  template <class Io>
  NORMOPS_INLINE State fold(const RowSlice<V>& slice, const Io& io) const {
    constexpr int64_t kBlock = kBlockSteps * kWidth<V>;
    const bool in_blocks = slice.lanes.inner() == 1 && slice.rows > 2 * kBlock;
    IndexedMaximum<V> blocks[kEnds];
    for (auto& block : blocks) {
      block = {Peak<V>::lowest().value, IndexOf<V>{}};
    }
    for (int64_t row = 0; in_blocks && row < slice.rows; row += kBlock) {
      const Bounds<V, kEnds> bounds = Base::fold(slice.part(row, kBlock), io);
      for (int end = 0; end < kEnds; ++end) {
        blocks[end] = blocks[end].then(bounds.value(end), splat_index<V>(row));
      }
    }
    State winners;
    for (int end = 0; end < kEnds; ++end) {
      locate(winners, end, slice.part(blocks[end].index[0], in_blocks ? kBlock : slice.rows), io);
    }
    return winners;
  }

  template <class Slice, class Io>
  NORMOPS_INLINE void locate(State& winners, int end, const Slice& slice, const Io& io) const {
    // If nothing beats -inf, every element is -inf and the first one wins.
    const IndexedMaximum<V> first{Peak<V>::lowest().value, IndexOf<V>{}};
    winners.best[end] = slice.reduce(first, [&](IndexedMaximum<V> best, Position at) NORMOPS_BODY {
      return best.then(this->oriented(io.source_at(at), end), slice.row_at(at));
    });
    winners.best[end].index += splat_index<V>(slice.first_row & ((1 << kEpochShift) - 1));
    winners.epoch[end] = splat_index<V>(slice.first_row >> kEpochShift);
  }

  NORMOPS_INLINE void emit(const State& winners, Slots slots) const {
    using Wide = Vector<int64_t, kWidth<V>>;
    for (int end = 0; end < kEnds; ++end) {
      this->emit_values(end, this->oriented(winners.best[end].value, end), slots);
      const Wide indices = (__builtin_convertvector(winners.epoch[end], Wide) << kEpochShift) +
                           __builtin_convertvector(winners.best[end].index, Wide);
      int64_t* first = this->ends[end].indices + slots.first;
      if (slots.stride == 1 && slots.lanes == kWidth<V>) {
        std::memcpy(first, &indices, sizeof indices);
      } else {
        for (int lane = 0; lane < slots.lanes; ++lane) {
          first[lane * slots.stride] = indices[lane];
        }
      }
    }
  }
};

}  // namespace

void extrema(const ExtremaArgs& args) {
  with_dtype(args.dtype, [&](auto element) {
    with_flag(args.end_count == 2, [&](auto both_ends) {
      using T = decltype(element);
      constexpr int kEnds = both_ends.value ? 2 : 1;
      const Buffers<T> io{static_cast<const T*>(args.input), nullptr, nullptr};
      if (args.ends[0].indices != nullptr) {
        walk(args.geometry, io, IndexedExtrema<T, kEnds>(args.ends));
      } else {
        walk(args.geometry, io, Extrema<T, kEnds>(args.ends));
      }
    });
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
