// Rows that each stream out during the arithmetic of the next.
//
// An op that takes exponentials in one pass and writes in another keeps either the CPU or the
// memory busy, never both. Staggered, it is up to twice as fast on data that outgrows the cache.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/op.h"

namespace normops::cpu::NORMOPS_ISA {

// 16-bit and float64 results are bound by arithmetic throughout, and gain nothing.
template <class Op, class Io>
constexpr bool can_stagger() {
  if constexpr (Op::kMaps) {
    return Op::kFoldsSlowly && sizeof(*Io::result) == sizeof(float);
  }
  return false;
}

// Calls `meanwhile(position)` as each step of the slow pass begins.
template <class Io, class Meanwhile>
struct StaggeredBuffers : Io {
  Meanwhile meanwhile;

  NORMOPS_INLINE void begin_slow_step(Position at) const {
    Io::begin_slow_step(at);
    meanwhile(at);
  }
  NORMOPS_INLINE void prefetch_result(Position /*at*/) const {}
};

// For contiguous rows of one slice each, whose results are whole, aligned vectors.
template <class Op, class Io>
void walk_staggered_rows(const Geometry geometry, Io shared_io, const Op& op) {
  using V = typename Io::V;
  shared_io.ahead = prefetch_distance(geometry.reduced);
  parallel_for(geometry.outer, geometry.reduced, [&](int64_t begin, int64_t end) {
    const Io io = shared_io;
    const int64_t length = geometry.reduced / kWidth<V> * kWidth<V>;  // so that no tail is compiled
    V kept[Op::kHasShortcut ? kMapSteps : 1];
    std::conditional_t<Op::kHasShortcut, V, typename Op::Factors> factors{};
    // Each kept value is read just before the next row's takes its place.
    const auto write_row_before = [&](Position at) NORMOPS_BODY {
      const Position before{at.offset - length, kWidth<V>, at.step};
      if constexpr (Op::kHasShortcut) {
        stream(io.result + before.offset, op.apply_kept(factors, kept, before));
      } else {
        stream(io.result + before.offset, op.apply(factors, io, before));
      }
    };
    for (int64_t row = begin; row < end; ++row) {
      const auto meanwhile = [&](Position at) NORMOPS_BODY {
        if (row > begin) {
          write_row_before(at);
        }
      };
      const StaggeredBuffers<Io, decltype(meanwhile)> staggered{io, meanwhile};
      const RowSlice<V> slice{{}, row * length, 0, length};
      if constexpr (Op::kHasShortcut) {
        factors = op.keep(slice, staggered, op.survey(slice, io), kept);
      } else {
        factors = op.finish(op.fold(slice, staggered));
      }
    }
    for (int64_t step = 0; step < length / kWidth<V>; ++step) {
      write_row_before({end * length + step * kWidth<V>, kWidth<V>, step});
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
