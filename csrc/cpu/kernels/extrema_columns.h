// The indexed extrema of 16-bit columns, found on the elements' bits. A vector then holds twice as
// many as if they were widened. Without an index, that gains nothing.
#pragma once

#include "cpu/kernels/extrema_bits.h"
#include "cpu/kernels/extrema_indices.h"
#include "cpu/walk/columns.h"

namespace normops::cpu::NORMOPS_ISA {

template <class T, int kEnds>
class ColumnExtrema : public ReduceOp {
  using Bits = ElementBits<T>;
  using V = Vector<int16_t>;

 public:
  // At odd widths below 256, this was up to 35% slower. Rows are numbered in 16 bits too.
  static bool suits(const Geometry& geometry) {
    return geometry.inner >= 256 && geometry.reduced - 1 <= INT16_MAX;
  }

  struct Leader {
    V key, element, row;

    NORMOPS_INLINE Leader then(Leader later) const {
      const auto beaten = later.key > key;
      return {higher(later.key, key), beaten ? later.element : element, beaten ? later.row : row};
    }
  };

  struct State {
    Leader ends[kEnds];

    friend NORMOPS_INLINE State merge(State earlier, State later) {
      unrolled<kEnds>([&](int end) NORMOPS_BODY {
        earlier.ends[end] = earlier.ends[end].then(later.ends[end]);
      });
      return earlier;
    }
  };

  explicit ColumnExtrema(const ExtremaArgs& args)
      : ends_(args.ends), streams_(should_stream_indices<T>(args)) {
    for (int end = 0; end < kEnds; ++end) {
      sign_[end] = splat_index<V>(ends_[end].is_minimum ? Bits::kSign : 0);
    }
  }

  void run(const Geometry& geometry, const T* input) const {
    const Io io{input};
    if (geometry.reduced <= kColumnRows) {
      walk_whole_columns</*kIsTall=*/false>(geometry, io, *this);
    } else {
      walk_column_tiles(geometry, io, *this);
    }
  }

  template <class Slice, class Io>
  NORMOPS_INLINE State fold(const Slice& slice, const Io& io) const {
    const auto state_at = [&](Position at) NORMOPS_BODY {
      const V x = io.source_at(at);
      State state;
      unrolled<kEnds>(
          [&](int end) NORMOPS_BODY { state.ends[end] = {key_of(x, end), x, slice.row_at(at)}; });
      return state;
    };
    State found = state_at(slice.position(0));
    found = slice.reduce(found, [&](State state, Position at) NORMOPS_BODY {
      return at.step == 0 ? state : merge(state, state_at(at));
    });
    unrolled<kEnds>([&](int end)
                        NORMOPS_BODY { found.ends[end].row += splat_index<V>(slice.first_row); });
    return found;
  }

  NORMOPS_INLINE void emit(const State& state, Slots slots) const {
    unrolled<kEnds>([&](int end) NORMOPS_BODY {
      const Leader leader = state.ends[end];
      copy_lanes(static_cast<T*>(ends_[end].values) + slots.first, &leader.element, slots.lanes);
      const auto part = [&](int i) NORMOPS_BODY {
        const auto half = reinterpret<std::array<Shorts, 2>>(leader.row)[i / 2];
        return part_as<Indices>(reinterpret<Vector<int32_t>>(zero_extend(half)), i % 2);
      };
      store_indices<kWidth<V>>(ends_[end].indices + slots.first, slots.lanes, streams_, part);
    });
  }

 private:
  // Only a last tile can be narrower than a vector.
  static NORMOPS_INLINE void copy_lanes(void* to, const void* from, int lanes) {
    if (__builtin_expect(lanes == kWidth<V>, 1)) {
      std::memcpy(to, from, sizeof(V));
    } else {
      std::memcpy(to, from, lanes * sizeof(T));
    }
  }

  struct Io {
    using V = Vector<int16_t>;
    const T* source;

    NORMOPS_INLINE V source_at(Position at) const {
      look_ahead<Cache::L2, T, sizeof(V)>(source, at);
      V bits{};
      copy_lanes(&bits, source + at.offset, at.lanes);
      return bits;
    }
  };

  // Orders elements as integers. The zeros tie, and so do all NaNs, above every number.
  NORMOPS_INLINE V key_of(V x, int end) const {
    constexpr auto kLowest = static_cast<int16_t>(Bits::kSign | Bits::kInfinity);
    const V size = lower(x & Bits::kMagnitude, V{} + int16_t{Bits::kInfinity + 1});
    return (x ^ sign_[end]) <= kLowest ? -size : size;
  }

  const ExtremeResult* ends_;
  bool streams_;
  V sign_[kEnds];
};

}  // namespace normops::cpu::NORMOPS_ISA
