// Merging states across threads. The order is fixed by the launch shape, so results repeat exactly.
#pragma once

#include "core/lanes.h"
#include "cuda/launch.cuh"

namespace normops::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

// The state of the lane whose number differs from this one's by the bits of `distance`.
template <class State>
NORMOPS_KERNEL_CODE State from_lane_at(State state, int distance) {
  struct Words {
    uint32_t word[sizeof(State) / 4];
  };
  auto other = reinterpret<Words>(state);
  shuffle_xor(kWholeWarp, other.word, distance);
  return reinterpret<State>(other);
}

// Over each run of `lanes` lanes, a power of two.
template <class State>
NORMOPS_KERNEL_CODE State merge_lanes(State state, int lanes) {
  NORMOPS_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) {
      break;
    }
    state = merge(state, from_lane_at(state, distance));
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

// Gives every thread of the block the merge of `count` states.
template <class State>
NORMOPS_KERNEL_CODE State merge_stored(const State* states, int count) {
  const int team = 1 << (31 - __clz(smaller(count, static_cast<int>(blockDim.x))));
  const int member = static_cast<int>(threadIdx.x) & (team - 1);  // the other threads repeat it
  State state = states[member];
#pragma unroll 1
  for (int i = member + team; i < count; i += team) {
    state = merge(state, states[i]);
  }
  // Two lanes take each other's states in opposite orders, which may round differently.
  return from_lane_at(merge_team(state, team), static_cast<int>(threadIdx.x % kWarp));
}

// Returns the states of all the cluster's blocks. Each must have called `announce_to_cluster`.
template <class State>
NORMOPS_KERNEL_CODE const State* share_in_cluster(State state, unsigned rank, unsigned blocks) {
  static_assert(sizeof(State) <= kLargestState);
  await_cluster();
  if (threadIdx.x < blocks) {
    reinterpret_cast<State*>(shared_memory_of(threadIdx.x) + kWarpStatesBytes)[rank] = state;
  }
  sync_cluster();
  return reinterpret_cast<const State*>(shared_memory() + kWarpStatesBytes);
}

// As merge_team, for teams that are interleaved: thread t is member t / lanes of team t % lanes.
// Members from `team` up add nothing. `slots` has room for a state from each thread.
template <class State>
NORMOPS_KERNEL_CODE State merge_interleaved(State state, int lanes, int lane, int team, int member,
                                            void* slots) {
  static_assert(sizeof(State) <= kLargestTileState);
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
