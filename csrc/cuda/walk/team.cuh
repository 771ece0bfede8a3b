// Merging states across threads. The order is fixed by the launch shape, so results repeat exactly.
#pragma once

#include "core/lanes.h"
#include "cuda/launch.cuh"

namespace normops::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

template <class State>
NORMOPS_KERNEL_CODE State merge_lanes(State state, int lanes) {
  struct Words {
    uint32_t word[sizeof(State) / 4];
  };
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    auto other = reinterpret<Words>(state);
    NORMOPS_UNROLL
    for (uint32_t& word : other.word) {
      word = __shfl_xor_sync(kWholeWarp, word, distance);
    }
    state = merge(state, reinterpret<State>(other));
  }
  return state;
}

// Gives each of `team` consecutive threads the merge of all their states. A team is a power of
// two: part of a warp, or else the whole block. Every thread of the block must call this.
template <class State>
NORMOPS_KERNEL_CODE State merge_team(State state, int team) {
  static_assert(sizeof(State) <= kLargestState);
  state = merge_lanes(state, smaller(team, kWarp));
  if (team <= kWarp) {
    return state;
  }
  auto* by_warp = reinterpret_cast<State*>(shared_memory());
  if (threadIdx.x % kWarp == 0) {
    by_warp[threadIdx.x / kWarp] = state;
  }
  __syncthreads();
  state = by_warp[threadIdx.x & (team / kWarp - 1)];
  __syncthreads();  // before the next merge overwrites them
  return merge_lanes(state, team / kWarp);
}

// The same for teams that are interleaved: thread t is member t / lanes of team t % lanes. Members
// from `team` up add nothing. `slots` has room for a state from each thread.
template <class State>
NORMOPS_KERNEL_CODE State merge_interleaved(State state, int lanes, int lane, int team, int member,
                                            void* slots) {
  static_assert(sizeof(State) <= kLargestState);
  if (team == 1) {
    return state;
  }
  auto* states = static_cast<State*>(slots);
  for (int left = team; left > 1;) {
    const int half = (left + 1) / 2;
    if (member >= half && member < left) {
      states[threadIdx.x] = state;
    }
    __syncthreads();
    if (member + half < left) {
      state = merge(state, states[threadIdx.x + half * lanes]);
    }
    left = half;
  }
  if (member == 0) {
    states[lane] = state;
  }
  __syncthreads();
  state = states[lane];
  __syncthreads();  // the next merge may lay out states of another size
  return state;
}

}  // namespace normops::cuda
