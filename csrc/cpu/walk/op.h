// What `walk` asks of an op. It is either a map (see core/maps/map.h), or a ReduceOp, which has
// `fold` too but keeps only the state:
//
//   void emit(State, Slots)
#pragma once

#include "core/geometry.h"
#include "core/kernels.h"
#include "core/maps/map.h"
#include "cpu/runtime.h"
#include "cpu/walk/slices.h"

namespace normops::cpu::NORMOPS_ISA {

struct ReduceOp {
  static constexpr bool kMaps = false;
};

// Where the lanes of a finished state belong in an [outer, inner] result.
struct Slots {
  int64_t first, stride;
  int lanes;
};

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
    if (at.ahead != 0) {
      prefetch_result(at, at.ahead);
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
    if (at.ahead != 0) {
      prefetch(buffer, at.offset + at.ahead);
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

template <class Op, class Slice, class Io>
NORMOPS_INLINE void apply_to_slice(const Op& op, const typename Op::Factors factors,
                                   const Slice& slice, const Io& io) {
  write_slice(slice, io, [&](Position at) NORMOPS_BODY { return op.apply(factors, io, at); });
}

// Runs an op from start to end on reductions that lie within one slice.
template <class Op, class Slice, class Io>
NORMOPS_INLINE void run_whole(const Op& op, const Slice& slice, const Io& io,
                              [[maybe_unused]] Slots slots) {
  if constexpr (!Op::kMaps) {
    op.emit(op.fold(slice, io), slots);
  } else if constexpr (Op::kHasShortcut) {
    op.map_whole(slice, io);
  } else {
    apply_to_slice(op, op.finish(op.fold(slice, io)), slice, io);
  }
}

// Merges `count` consecutive sets of `width` states into the first set. Taking neighbours
// pairwise keeps their order, and makes rounding error grow with the logarithm of the count.
template <class State>
void merge_pairwise(State* states, int64_t count, int64_t width) {
  for (int64_t span = 1; span < count; span *= 2) {
    for (int64_t set = 0; set + span < count; set += 2 * span) {
      State* earlier = states + set * width;
      for (int64_t i = 0; i < width; ++i) {
        earlier[i] = merge(earlier[i], earlier[span * width + i]);
      }
    }
  }
}

// The workspace of a reduction in chunks: a state per chunk and strip, then a MapOp's factors.
template <class Op>
class ChunkStates {
 public:
  using State = typename Op::State;

  ChunkStates(int64_t chunks, int64_t strips) : chunks_(chunks), strips_(strips) {}

  size_t bytes() const {
    size_t strip_bytes = chunks_ * sizeof(State);
    if constexpr (Op::kMaps) {
      strip_bytes += sizeof(typename Op::Factors);
    }
    return strips_ * strip_bytes;
  }

  State* of_chunk(void* workspace, int64_t chunk) const {
    return static_cast<State*>(workspace) + chunk * strips_;
  }

  auto* factors(void* workspace) const {
    return reinterpret_cast<typename Op::Factors*>(of_chunk(workspace, chunks_));
  }

  // `slots_of(strip)` is asked only by a ReduceOp.
  template <class SlotsOf>
  void finish(const Op& op, void* workspace, [[maybe_unused]] const SlotsOf& slots_of) const {
    State* states = of_chunk(workspace, 0);
    merge_pairwise(states, chunks_, strips_);
    for (int64_t strip = 0; strip < strips_; ++strip) {
      if constexpr (Op::kMaps) {
        factors(workspace)[strip] = op.finish(states[strip]);
      } else {
        op.emit(states[strip], slots_of(strip));
      }
    }
  }

 private:
  int64_t chunks_, strips_;
};

}  // namespace normops::cpu::NORMOPS_ISA
