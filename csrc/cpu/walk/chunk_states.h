// Keeping and merging the states of a reduction that is cut into chunks.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/op.h"

namespace normops::cpu::NORMOPS_ISA {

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

// Whether each unit in progress can keep a float32 for each of its elements: in up to 1 MB for each
// thread, and unless the input is small, for at most one element in 50.
inline bool can_keep_in_scratch(const Workload& work) {
  constexpr int64_t kMostValues = 1 << 18;
  const int64_t elements = work.units * work.unit_elements;
  const int64_t values = work.unit_elements * units_at_once(work);
  return elements <= kMostValues || (work.unit_elements <= kMostValues && values <= elements / 50);
}

// The workspace of a reduction in chunks: a state per chunk and strip, then a MapOp's factors.
template <class Op>
class ChunkStates {
 public:
  using State = typename Op::State;

  ChunkStates(int64_t chunks, int64_t strips) : chunks_(chunks), strips_(strips) {}

  size_t bytes() const {
    if constexpr (Op::kMaps) {
      return strips_ * (chunks_ * sizeof(State) + sizeof(typename Op::Factors));
    } else {
      return strips_ * chunks_ * sizeof(State);
    }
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
