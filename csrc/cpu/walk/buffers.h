// Reading and writing an op's memory at the positions of a slice.
#pragma once

#include "core/kernels.h"
#include "cpu/runtime.h"
#include "cpu/walk/slices.h"

namespace normops::cpu::NORMOPS_ISA {

template <class Source, class Result = Source>
struct Buffers {
  using V = VectorFor<Source>;

  const Source* source;
  const Source* grad;    // null in a forward pass
  Result* result;        // null for a ReduceOp
  bool streams = false;  // whether the result may bypass the cache

  static Buffers from(const MapBuffers& raw) {
    return {static_cast<const Source*>(raw.source), static_cast<const Source*>(raw.grad),
            static_cast<Result*>(raw.result),
            outgrows_cache(raw.geometry.elements() * sizeof(Result))};
  }

  NORMOPS_INLINE V source_at(Position at) const { return read(source, at); }
  NORMOPS_INLINE V grad_at(Position at) const { return read(grad, at); }
  NORMOPS_INLINE void write(Position at, V x) const {
    if (at.next.wanted) {
      prefetch(result, at.next.offset);
    }
    store(result + at.offset, x, at.lanes);
  }

  template <class Slice, class Value>
  NORMOPS_INLINE void write_steps(const Slice& slice, const Value& value) const {
    slice.for_each([&](Position at) NORMOPS_BODY { write(at, value(at)); });
  }

  // A pass that is busy with arithmetic asks for the memory of the passes to come.
  NORMOPS_INLINE void prefetch_source(Position at, int64_t ahead) const {
    prefetch(source, at.offset + ahead);
  }
  NORMOPS_INLINE void prefetch_result(Position at, int64_t ahead) const {
    prefetch(result, at.offset + ahead);
  }

  static NORMOPS_INLINE V read(const Source* buffer, Position at) {
    if (at.next.wanted) {
      prefetch(buffer, at.next.offset);
    }
    return load(buffer + at.offset, at.lanes);
  }
};

// Writes value(position) all over a slice. Positions need not be the slice's own steps.
template <class V, class Io, class Value>
NORMOPS_INLINE void write_slice(const ColumnSlice<V>& slice, const Io& io, const Value& value) {
  if (io.streams && slice.stride % kWidth<V> == 0 && lanes_past_alignment(io.result) == 0) {
    slice.for_each([&](Position at) NORMOPS_BODY { stream(io.result + at.offset, value(at)); });
  } else {
    io.write_steps(slice, value);
  }
}

template <class V, class Io, class Value>
NORMOPS_INLINE void write_slice(const RowSlice<V>& slice, const Io& io, const Value& value) {
  // A line that is part streamed and part stored is slow, so short rows are never streamed.
  constexpr int64_t kLeastStreamed = 64 * kWidth<V>;
  // Streaming leaves the read path idle. This distance was the best of 1K to 64K elements.
  constexpr int64_t kAhead = 4096;
  if (!io.streams || slice.lanes.inner() != 1 || slice.rows < kLeastStreamed) {
    return io.write_steps(slice, value);
  }
  const int64_t end = slice.offset + slice.rows;
  for (int64_t next = slice.offset; next < end;) {
    const int skew = lanes_past_alignment(io.result + next);
    if (skew == 0 && next + kWidth<V> <= end) {
      for (; next + kWidth<V> <= end; next += kWidth<V>) {
        prefetch(io.source, next + kAhead);
        stream(io.result + next, value(Position{next, kWidth<V>, 0}));
      }
    } else {
      const Position at{next, lanes_for<V>(smaller<int64_t>(kWidth<V> - skew, end - next)), 0};
      io.write(at, value(at));
      next += at.lanes;
    }
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
