// A map reduces each line of its source, then writes an element for each that it read. It is
// written once, for vectors on the CPU and for threads on the GPU:
//
//   State fold(slice, io)       summarizes a slice; merge(earlier, later) joins two summaries
//   Factors finish(State)
//   V apply(Factors, io, at)    the result at one position
//
// A slice is as much of a line as is cheap to pass over several times. The backend supplies it:
//
//   slice.reduce(empty, absorb)     folds every position in with absorb(state, at), and gives each
//                                   lane or thread the state of its own line's whole slice
//   slice.all(condition)            whether it holds for all lines that must reduce in step
//   io.source_at(at), io.grad_at(at)
#pragma once

#include "core/lanes.h"

namespace normops {

// How `absorb` must read what an earlier `reduce` gave, with `at` of its own type (auto). A slice
// whose lanes run along one line at a time, but that leaves a different line's state in each,
// overloads this for its positions.
template <class Value, class Position>
NORMOPS_INLINE Value of_line(Value value, const Position& /*at*/) {
  return value;
}

// An `absorb` in two stages, for one that stores what it took long to compute. A slice may take the
// first stage at several positions before the second at any. Their instructions can then be
// interleaved, which a store between them would forbid: that is up to 20% faster.
template <class First, class Second>
struct Staged {
  const First& compute;  // (at) -> value
  const Second& absorb;  // (state, at, value) -> state

  template <class State, class Position>
  NORMOPS_KERNEL_CODE State operator()(State state, Position at) const {
    return absorb(state, at, compute(at));
  }
};

template <class First, class Second>
NORMOPS_KERNEL_CODE Staged<First, Second> staged(const First& compute, const Second& absorb) {
  return {compute, absorb};
}

struct MapOp {
  static constexpr bool kMaps = true;
  static constexpr bool kReadsGrad = false;
  // A line may be padded with this, in the source and the gradient, and fold to the same state.
  static constexpr float kPadding = 0;
  // Set by an op whose `fold` is bound by arithmetic. Each step of that must begin with
  // io.begin_slow_step(at), where the backend may prefetch, or write the line before.
  static constexpr bool kFoldsSlowly = false;
  // Set by an op whose `fold` is two passes that it also offers apart: `survey`, `fold_surveyed`.
  static constexpr bool kSurveys = false;
  // Set by an op with `map_whole(slice, io)`, a shortcut for a line that is a single slice.
  // It must also offer the three passes of that apart: `survey`, `keep` and `write_kept`, which
  // multiplies what was kept by the scale that `keep` returned. `keep_with` hands those values to
  // a function instead. For a part of a longer line, so does `fold_keeping`, and the `scale` of
  // `factors_of_part` turns them into what `apply` would give with those factors.
  static constexpr bool kHasShortcut = false;
};

}  // namespace normops
