// A slice is a short run of vectors that an op passes over, perhaps several times.
//
// The kinds have the same members, as far as they need them. `reduce` leaves in each lane the state
// of the whole reduction that the lane belongs to, so an op need not know whether lanes run along
// or across its rows. `for_each_run` visits every position, in arrays of one or more. A RowBatch
// differs: see there.
#pragma once

#include <array>

#include "core/maps/map.h"
#include "cpu/simd/memory.h"
#include "cpu/simd/shuffle.h"

namespace normops::cpu::NORMOPS_ISA {

// How many elements ahead a pass prefetches what it will itself read or write. With AVX2 on a Zen
// 3, twice this crowds the L1 cache and costs up to 15%, and half loses up to 10% in main memory.
// A fresh result is seldom in cache, and then prefetching it saves a quarter or more.
inline constexpr int64_t kNearElements = NORMOPS_VECTOR_BYTES == 64 ? 2048 : 1024;

// An element that each access prefetches.
struct Lookahead {
  bool wanted;
  int64_t offset;
};

// One vector of a slice. Keep it small: with one more field, GCC's softmax was up to 30% slower.
struct Position {
  int64_t offset;  // in elements, from the start of the buffer
  int lanes;       // that may be read and written
  int64_t step;    // from 0 within the slice, or see BatchPosition
  Lookahead next = {};
};

// The even or the odd elements of two vectors' worth. A function that treats all lanes alike can
// accept this as well as a Position, and may then be quicker (see simd/alternate.h).
struct AlternatePosition {
  int64_t offset;
  bool odd;
};

// Vectors in a map's slice: few enough for the L1 cache, and for float32 running sums.
inline constexpr int64_t kMapSteps = 256;

// Short lines that take each pass together, so that one's wait is filled with work on the others.
inline constexpr int kBatchLines = 8;

// Vectors that are computed together before any is stored. One exp after another fills the CPU's
// scheduler with instructions that cannot start yet.
// With 32 registers, 8 was 12% faster than 4. float64 is not worth the compile time.
template <class V>
inline constexpr int kRunSteps = sizeof(ScalarOf<V>) <= 4 ? NORMOPS_VECTOR_BYTES / 8 : 2;

// How many states a reduction along rows keeps in registers: a power of two, and 4 unless
// the state says otherwise.
template <class State, class = void>
inline constexpr int kRunningStates = 4;
template <class State>
inline constexpr int kRunningStates<State, std::void_t<decltype(State::kRunning)>> =
    State::kRunning;

template <class Element, size_t... kIndex>
NORMOPS_INLINE auto array_of(const Element& element, std::index_sequence<kIndex...> /*indices*/) {
  return std::array{element(int{kIndex})...};
}

// The array whose element i is element(i).
template <int kCount, class Element>
NORMOPS_INLINE auto array_of(const Element& element) {
  return array_of(element, std::make_index_sequence<kCount>{});
}

struct AsItIs {
  template <class Value>
  NORMOPS_INLINE Value operator()(Value value) const {
    return value;
  }
};

template <int kCount, class State>
NORMOPS_INLINE State merge_tree(const State* states) {
  if constexpr (kCount == 1) {
    return states[0];
  } else {
    return merge(merge_tree<kCount / 2>(states), merge_tree<kCount / 2>(states + kCount / 2));
  }
}

// Absorbs a run of positions, into the running states in turn.
template <class State, size_t kStates, class At, size_t kCount, class Absorb>
NORMOPS_INLINE void absorb_run(std::array<State, kStates>& states,
                               const std::array<At, kCount>& run, const Absorb& absorb) {
  unrolled<kCount>([&](int i)
                       NORMOPS_BODY { states[i % kStates] = absorb(states[i % kStates], run[i]); });
}

template <class State, size_t kStates, class At, size_t kCount, class First, class Second>
NORMOPS_INLINE void absorb_run(std::array<State, kStates>& states,
                               const std::array<At, kCount>& run,
                               const Staged<First, Second>& stages) {
  auto values = array_of<kCount>([&](int i) NORMOPS_BODY { return stages.compute(run[i]); });
  unrolled<kCount>([&](int i) NORMOPS_BODY {
    states[i % kStates] = stages.absorb(states[i % kStates], run[i], values[i]);
  });
}

// The same where the states are chains of one reduction, to be merged in the end.
template <class State, size_t kChains, class Run, class Absorb>
NORMOPS_INLINE void extend_chains(std::array<State, kChains>& chains, State /*empty*/,
                                  const Run& run, const Absorb& absorb) {
  absorb_run(chains, run, absorb);
}

// A staged run is summed apart, and the chains take turns to receive it, so that they grow more
// slowly. A softmax's gradient bears their rounding three times over: 64 steps break its bound.
template <class State, size_t kChains, class Run, class First, class Second>
NORMOPS_INLINE void extend_chains(std::array<State, kChains>& chains, State empty, const Run& run,
                                  const Staged<First, Second>& stages) {
  std::array<State, 1> own{empty};
  absorb_run(own, run, stages);
  State extended = merge(chains[0], own[0]);
  unrolled<kChains - 1>([&](int i) NORMOPS_BODY { chains[i] = chains[i + 1]; });
  chains.back() = extended;
}

}  // namespace normops::cpu::NORMOPS_ISA
