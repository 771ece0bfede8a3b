// Reading and writing operands by their role.
#pragma once

#include <algorithm>

#include "core/passes/pass.h"
#include "cpu/runtime.h"
#include "cpu/simd/memory.h"
#include "cpu/stages/lookahead.h"

namespace normops::cpu::NORMOPS_ISA {

// In place of an element type.
struct Absent {};

// Vectors that are computed together before any is stored, so that their instructions interleave.
inline constexpr int kRunSteps = 4;

// A place in the full inputs of a tile.
template <class Source, class Grad>
struct Inputs {
  using V = VectorFor<Source>;
  static constexpr bool kHasGrad = !std::is_same_v<Grad, Absent>;

  const Source* source;
  const Grad* grad;

  static NORMOPS_INLINE Inputs at(const Tile& tile, int64_t outer, int64_t step) {
    return {Tile::at<Source>(tile.source, outer, step),
            kHasGrad ? Tile::at<Grad>(tile.grad, outer, step) : nullptr};
  }

  NORMOPS_INLINE Inputs moved(int64_t in_source, int64_t in_grad) const {
    return {source + in_source, kHasGrad ? grad + in_grad : nullptr};
  }

  NORMOPS_INLINE Element<V> read(int64_t offset, int lanes = kWidth<V>) const {
    if constexpr (kHasGrad) {
      return {load(source + offset, lanes), load(grad + offset, lanes)};
    } else {
      return {load(source + offset, lanes), V{}};
    }
  }

  // Whether a run, and a result that is made from it, may be in another order than in memory.
  template <class... Result>
  static constexpr bool kAlternates =
      kCanAlternate<Source, std::conditional_t<kHasGrad, Grad, Source>, Result...>;

  template <bool kInAnyOrder>
  NORMOPS_INLINE auto read_run(int64_t offset) const {
    constexpr bool kShuffled = kInAnyOrder && kAlternates<>;
    return array_of<kRunSteps>([&](int i) NORMOPS_BODY {
      if constexpr (kHasGrad) {
        return Element<V>{load_of_run<kShuffled>(source + offset, i),
                          load_of_run<kShuffled>(grad + offset, i)};
      } else {
        return Element<V>{load_of_run<kShuffled>(source + offset, i), V{}};
      }
    });
  }

  template <Cache kCache>
  NORMOPS_INLINE void fetch(int64_t in_source, [[maybe_unused]] int64_t in_grad,
                            int64_t count) const {
    prefetch<kCache>(source, in_source, count);
    if constexpr (kHasGrad) {
      prefetch<kCache>(grad, in_grad, count);
    }
  }
};

// Consecutive lines, one in each of the first `lanes` lanes.
template <class V>
struct Lines {
  using S = ScalarOf<V>;

  int64_t first;
  int lanes;

  // The operand is in the compute type.
  template <class Void>
  NORMOPS_INLINE V load(Operand<Role::PerLine, Void> operand, S if_absent) const {
    return operand ? NORMOPS_ISA::load(static_cast<const S*>(operand.data) + first, lanes)
                   : splat<V>(if_absent);
  }

  __attribute__((noinline)) void store(Output<Role::PerLine> operand, V values) const {
    with_dtype(operand.dtype, [&](auto element) {
      using T = decltype(element);
      if constexpr (std::is_same_v<Compute<T>, S>) {
        if (operand) {
          NORMOPS_ISA::store(static_cast<T*>(operand.data) + first, values, lanes);
        }
      }
    });
  }
};

// Calls body(index of the first, lines) for each vector's worth of `count` lines.
template <class V, class Body>
NORMOPS_INLINE void for_each_vector_of_lines(int64_t first_line, int64_t count, const Body& body) {
  for (int64_t i = 0; i < count; i += kWidth<V>) {
    body(i, Lines<V>{first_line + i, lanes_for<V>(count - i)});
  }
}

// The operand's element for each of `count` strands, from channel `first` on.
template <class S>
__attribute__((noinline)) void read_channels(S* to, Input<Role::PerChannel> operand, S if_absent,
                                             int64_t first, int64_t count, int64_t channels) {
  if (!operand) {
    std::fill_n(to, count, if_absent);
    return;
  }
  with_dtype(operand.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) <= sizeof(S)) {
      for (int64_t run = 0; count > 0; to += run, count -= run, first = 0) {
        run = std::min(count, channels - first);
        convert(to, static_cast<const T*>(operand.data) + first, run);
      }
    }
  });
}

template <class S>
__attribute__((noinline)) void write_parameter(Buffer<void> operand, int64_t first, int64_t count,
                                               const S* values) {
  with_dtype(operand.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) <= sizeof(S)) {
      convert(static_cast<T*>(operand.data) + first, values, count);
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
