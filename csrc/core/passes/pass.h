// A pass is an op's arithmetic, written once for vectors on the CPU and for threads on the GPU:
//
//   fold(slice)                  gives the State of each strand's part in the slice
//   merge(State, State)          joins two parts of a line, in either order
//   emit(State, lines)           stores per-line results, by lines.store(operand, value)
//   finish(State, lines)         gives the Factors that the line's elements need
//   write(slice, factors)        writes the slice's part of the full result
//
// A slice is as much of some strands as is cheap to go over several times. What it gives for each
// strand is a plain value in a GPU thread and a table on the CPU, so only its functions look
// inside:
//
//   slice.reduce(StartFrom<State>{}, absorb, given...)   folds by absorb(state, element, given...)
//   slice.reduce_costly(...)                 the same, if a step costs as much as an exponential
//   slice.write(formula, given)              writes formula(element, given)
//   slice.each(function, values...)          maps the strands' values
//   slice.all(condition, values...)          whether it holds for strands that must go in step
//   slice.constant(value), slice.length()
//   slice.front()                            at least the first quarter of each strand
//
// A loop may also be given values that belong to the positions along a strand. A pass that clears
// `kFolds` has only `write(slice)`, and gets what it needs of a line from the operands:
//
//   slice.per_line(function)                 gives each strand function(lines)
//
// A pass that sets `kKeeps` can spare `write` an expensive step:
//
//   slice.keep_and_sum(formula, given)       keeps formula(element, given), and sums it
//   slice.has_kept()                         whether those values are still there
//   slice.write_kept(formula, given)         as `write`, with them as the elements
#pragma once

#include "core/states/maximum.h"
#include "core/states/scale.h"

namespace normops {

template <class V>
struct Element {
  V x, grad;
};

// Names a state whose `none()` is the state of no elements. That is then a constant in the loop.
template <class State>
struct StartFrom {};

struct Pass {
  struct Factors {};

  static constexpr bool kFolds = true;
  static constexpr bool kWrites = true;
  static constexpr bool kReadsGrad = false;
  static constexpr bool kKeeps = false;
  static constexpr bool kIsExact = false;  // whether its fold has the same bits in any order
  // Whether a strand may be padded with kPadding, in the source and the gradient, and still fold to
  // the same state.
  static constexpr bool kPads = false;
  static constexpr float kPadding = 0;

  template <class State, class Lines>
  NORMOPS_KERNEL_CODE void emit(const State& /*state*/, const Lines& /*lines*/) const {}
};

// For sums that can overflow or underflow. fold_at(scale) folds the elements times a power of two.
// Ordinary values need none, so 1 is tried first. Strands that were fine keep it, and so their
// bits.
template <class V, class Slice, class FoldAt, class IsFine>
NORMOPS_KERNEL_CODE auto fold_in_range(const Slice& slice, const FoldAt& fold_at,
                                       const IsFine& is_fine) {
  const auto unscaled = fold_at(slice.constant(splat<V>(1)));
  if (__builtin_expect(slice.all(is_fine, unscaled), 1)) {
    return unscaled;
  }
  const auto absorb = [](Peak<V> peak, Element<V> element)
                          NORMOPS_BODY { return merge(peak, {magnitude(element.x)}); };
  const auto scale_for = [&](auto state, Peak<V> peak) NORMOPS_BODY {
    return is_fine(state) ? splat<V>(1) : unit_scale(peak.value);
  };
  return fold_at(slice.each(scale_for, unscaled, slice.reduce(StartFrom<Peak<V>>{}, absorb)));
}

}  // namespace normops
