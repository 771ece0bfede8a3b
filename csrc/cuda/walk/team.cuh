// Merging states across threads. The order is fixed by the launch shape, so results repeat exactly.
#pragma once

#include "core/lanes.h"
#include "cuda/launch.cuh"

namespace normops::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

// Over each run of `lanes` lanes, a power of two.
template <class State>
NORMOPS_KERNEL_CODE State merge_lanes(State state, int lanes) {
  struct Words {
    uint32_t word[sizeof(State) / 4];
  };
  NORMOPS_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) {
      break;
    }
    auto other = reinterpret<Words>(state);
    NORMOPS_UNROLL
    for (uint32_t& word : other.word) {
      word = __shfl_xor_sync(kWholeWarp, word, distance);
    }
    state = merge(state, reinterpret<State>(other));
  }
  return state;
}

// Gives each lane of a warp the merge of up to 32 states.
template <class State>
NORMOPS_KERNEL_CODE State merge_few(const State* states, int count) {
  static_assert(sizeof(State) <= kLargestState);
  const int lanes = 1 << (31 - __clz(count - 1));  // half of them or more
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  const State first = states[lane];
  return merge_lanes(lane + lanes < count ? merge(first, states[lane + lanes]) : first, lanes);
}

// Gives each of `team` consecutive threads the merge of all their states. A team is a power of two
// up to a warp, or whole warps from the block's `first_warp` on. Every thread must call this.
template <class State>
NORMOPS_KERNEL_CODE State merge_team(State state, int team, int first_warp = 0) {
  state = merge_lanes(state, team);
  if (team <= kWarp) {
    return state;
  }
  auto* by_warp = reinterpret_cast<State*>(shared_memory());
  if (threadIdx.x % kWarp == 0) {
    by_warp[threadIdx.x / kWarp] = state;
  }
  __syncthreads();
  state = merge_few(by_warp + first_warp, team / kWarp);
  __syncthreads();  // before the next merge overwrites them
  return state;
}

// As merge_team, for teams that are interleaved: thread t is member t / lanes of team t % lanes.
// Members from `team` up add nothing. `slots` has room for a state from each thread.
template <class State>
NORMOPS_KERNEL_CODE State merge_interleaved(State state, int lanes, int lane, int team, int member,
                                            void* slots) {
  static_assert(sizeof(State) <= kLargestState);
  if (team == 1) {
    return state;
  }
  // Each halving takes a barrier, so every member merges the last few for itself.
  constexpr int kFew = 8;
  auto* states = static_cast<State*>(slots);
  int left = team;
  while (left > kFew) {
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
  if (member < left) {
    states[threadIdx.x] = state;
  }
  __syncthreads();
  state = states[lane];
#pragma unroll 1
  for (int slot = lane + lanes; slot < left * lanes; slot += lanes) {
    state = merge(state, states[slot]);
  }
  __syncthreads();  // before the next merge overwrites them
  return state;
}

}  // namespace normops::cuda
