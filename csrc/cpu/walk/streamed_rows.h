// Contiguous rows of one slice each, whose result bypasses the cache.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/op.h"
#include "cpu/walk/row_stream.h"

namespace normops::cpu::NORMOPS_ISA {

// For float32 results. 16-bit ones are bound by arithmetic, and float64 is not worth the compile
// time.
template <class Op, class Io>
constexpr bool can_stream_rows() {
  if constexpr (Op::kMaps) {
    return sizeof(*Io::result) == sizeof(float);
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

// An op that takes exponentials in one pass and writes in another keeps either the CPU or the
// memory busy, never both. With each row written during the arithmetic of the next, it is up to
// twice as fast.
template <class Op, class Io>
void stagger_rows(int64_t begin, int64_t end, int64_t length, const Io io, const Op& op) {
  using V = typename Io::V;
  RowStream<V> out(io.result + begin * length, length);
  int64_t out_offset = 0;
  V kept[Op::kHasShortcut ? kMapSteps : 1];
  std::conditional_t<Op::kHasShortcut, V, typename Op::Factors> factors{};
  // Each kept value is read before the next row's takes its place.
  const auto value = [&](int64_t element) NORMOPS_BODY {
    if constexpr (Op::kHasShortcut) {
      return load(reinterpret_cast<const ScalarOf<V>*>(kept) + element) * factors;
    } else {
      return op.apply(factors, io, Position{out_offset + element, kWidth<V>, 0});
    }
  };
  const auto meanwhile = [&](Position at) NORMOPS_BODY { out.write_at_step(at.step, value); };
  const StaggeredBuffers<Io, decltype(meanwhile)> staggered{io, meanwhile};
  for (int64_t row = begin; row < end; ++row) {
    const RowSlice<V> slice{{}, row * length, 0, length};
    if constexpr (Op::kHasShortcut) {
      factors = op.keep(slice, staggered, op.survey(slice, io), kept);
    } else {
      factors = op.finish(op.fold(slice, staggered));
    }
    out_offset = slice.offset;
    out.begin_row(value);
  }
  out.write_rest(value);
  out.end_last_row();
}

template <class Op, class Io>
void stream_batches(int64_t begin, int64_t end, int64_t length, const Io io, const Op& op) {
  using V = typename Io::V;
  RowStream<V> out(io.result + begin * length, length);
  map_row_range(op, begin, end, length, io,
                [&](const RowSlice<V>& row, const auto& value)
                    NORMOPS_BODY { out.write_row(io, row.offset, value); });
  out.end_last_row();
}

template <class Op, class Io>
void walk_streamed_rows(const Geometry geometry, Io io, const Op& op) {
  // On shorter rows, log-softmax gains more by sharing its logarithm within a batch.
  constexpr int64_t kLeastStaggered = 256;
  const int64_t length = geometry.reduced;
  io.ahead = prefetch_distance(length);
  parallel_for(geometry.outer, length, [&](int64_t begin, int64_t end) {
    if constexpr (Op::kFoldsSlowly) {
      if (Op::kHasShortcut || length >= kLeastStaggered) {
        return stagger_rows(begin, end, length, io, op);
      }
    }
    if constexpr (!Op::kHasShortcut) {
      stream_batches(begin, end, length, io, op);
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
