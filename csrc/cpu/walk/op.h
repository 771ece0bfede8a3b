// What `walk` asks of an op. Every op has
//
//   State fold(slice, buffers)   summarizes a slice; merge(earlier, later) joins two summaries
//
// and is either a MapOp, which goes on to write an element for each that it read:
//
//   Factors finish(State)
//   V apply(Factors, buffers, position)
//
// or a ReduceOp, which keeps only the state:
//
//   void emit(State, Slots)
#pragma once

#include "core/geometry.h"
#include "core/kernels.h"
#include "cpu/walk/slices.h"

namespace normops::cpu::NORMOPS_ISA {

struct MapOp {
  static constexpr bool kMaps = true;
  // Set by an op with `map_whole(slice, buffers)`, a shortcut for a reduction that is one slice.
  static constexpr bool kHasShortcut = false;
  // Vectors in one row slice: few enough for the L1 cache, and for float32 running sums.
  static constexpr int64_t kRowSteps = 256;
};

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
  const Source* grad;  // null in a forward pass
  Result* result;      // null for a ReduceOp

  static Buffers from(const MapBuffers& raw) {
    return {static_cast<const Source*>(raw.source), static_cast<const Source*>(raw.grad),
            static_cast<Result*>(raw.result)};
  }

  NORMOPS_INLINE V source_at(Position at) const { return load(source + at.offset, at.lanes); }
  NORMOPS_INLINE V grad_at(Position at) const { return load(grad + at.offset, at.lanes); }
  NORMOPS_INLINE void write(Position at, V x) const { store(result + at.offset, x, at.lanes); }
};

template <class Op, class Slice, class Io>
NORMOPS_INLINE void apply_to_slice(const Op& op, const typename Op::Factors factors,
                                   const Slice& slice, const Io& io) {
  slice.for_each([&](Position at) NORMOPS_BODY { io.write(at, op.apply(factors, io, at)); });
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
