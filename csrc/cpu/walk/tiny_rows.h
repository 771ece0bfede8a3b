// Contiguous rows of a tiny length, which is a constant here. With no loop down a strip, a map is
// about 1.4 times as fast as in a Batch, and the extrema two to four times.
#pragma once

#include "cpu/walk/held_columns.h"

namespace normops::cpu::NORMOPS_ISA {

// Each length is another copy of the op, and a map's are large.
template <class Op, class V>
inline constexpr int kMostUnrolled = Op::kMaps ? std::min(kMostTiny<V>, 5) : kMostTiny<V>;

// A vector's worth of rows, which have been transposed.
template <class V, int kLength>
struct TinyRows : HeldSlice<V> {
  const V* source;
  const V* grad;
  int64_t offset;  // of the rows themselves

  NORMOPS_INLINE HeldColumn<V> column(int step) const { return {source[step], grad[step], step}; }

  template <class State, class Absorb>
  NORMOPS_INLINE State reduce(State empty, const Absorb& absorb) const {
    std::array<State, 1> state{empty};
    absorb_run(state, array_of<kLength>([&](int i) NORMOPS_BODY { return column(i); }), absorb);
    return state[0];
  }
};

template <class Io>
struct TinyBuffers : HeldBuffers<Io> {
  using V = typename Io::V;

  bool streamed = this->streams && !Io::kStreamsPoorly && lanes_past_alignment(this->result) == 0;

  template <int kLength, class Value>
  NORMOPS_INLINE void write_steps(const TinyRows<V, kLength>& rows, const Value& value) const {
    V results[kLength];
    unrolled<kLength>([&](int i) NORMOPS_BODY { results[i] = value(rows.column(i)); });
    interleave(results);
    if (!streamed) {
      prefetch_lines(this->result, rows.offset + kNearElements, kLength * kWidth<V>);
    }
    const auto position = [&](int i) NORMOPS_BODY {
      return Position{rows.offset + i * kWidth<V>, kWidth<V>, i};
    };
    const auto result_at = [&](Position at) NORMOPS_BODY { return results[at.step]; };
    Io::write_run(array_of<kLength>(position), result_at, streamed);
  }
};

template <int kLength, class Op, class Io>
__attribute__((noinline)) void run_tiny_strips(int64_t begin, int64_t end, const Io io,
                                               const Op op) {
  using V = typename Io::V;
  constexpr int kLanes = kWidth<V>;
  // A ReduceOp has no second pass to wait for, and its strip stays in registers.
  constexpr int64_t kStrips = Op::kMaps ? kBatchLines : 1;
  const TinyBuffers<Io> tiny_io{{io}};
  const auto gather = [](V(&columns)[kLength], const auto* from) NORMOPS_BODY {
    prefetch_strip(from, 0, kLength);
    load_deinterleaved(columns, from);
  };
  for (int64_t first = begin; first < end; first += kStrips) {
    const int64_t count = kStrips == 1 ? 1 : smaller(kStrips, end - first);
    V source[kStrips][kLength];
    V grad[kStrips][kLength];
    const auto line = [&](int64_t i) NORMOPS_BODY {
      const int64_t row = (first + i) * kLanes;
      return std::pair{
          TinyRows<V, kLength>{{}, source[i], Op::kReadsGrad ? grad[i] : source[i], row * kLength},
          Slots{row, 1, kLanes}};
    };
    for_each_line(count, line, [&](int64_t i, const auto& rows) NORMOPS_BODY {
      gather(source[i], io.source + rows.offset);
      if constexpr (Op::kReadsGrad) {
        gather(grad[i], io.grad + rows.offset);
      }
    });
    run_batch(op, count, kLength, line, tiny_io);
  }
}

// Returns how many rows it took: those that fill vectors.
template <int kLength, class Op, class Io>
int64_t walk_tiny_rows(int64_t rows, const Io& io, const Op& op) {
  constexpr int kLanes = kWidth<typename Io::V>;
  parallel_for(rows / kLanes, int64_t{kLength} * kLanes,
               [&](int64_t begin, int64_t end) { run_tiny_strips<kLength>(begin, end, io, op); });
  return rows / kLanes * kLanes;
}

}  // namespace normops::cpu::NORMOPS_ISA
