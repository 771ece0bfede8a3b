// What the row and column kernels ask of a pass. They call a strand (see core/problem.h) a line,
// and leave it to a merge to join the strands of a longer one.
//
//   State fold(slice, io)               with slice.reduce(empty, absorb(state, position)),
//                                       io.source_at(position) and io.grad_at(position)
//   void emit(State, line)              takes the state of a whole line, in one thread
//   void prefetch(slice)                for what else it will read, while a row is on its way
//
// and if it writes:
//
//   Factors finish(State, line)         for a line whose state is at hand
//   Factors recall(line)                for one whose state was emitted by an earlier launch
//   void write(slice, io, Factors)
//
// A pass that has work for each pack, such as loading its parameters, uses `slice.reduce_packs` and
// `io.write_packs`. A pack has Io::kPack positions, which is one in a tile.
//
// shared_pass.cuh makes one of these from a pass that is written for both devices.
#pragma once

#include "core/kernels.h"
#include "core/passes/pass.h"
#include "cuda/walk/operands.cuh"

namespace normops::cuda {

enum class Phase : uint8_t {
  Whole,          // fold, emit and write
  Fold,           // only store each slice's state
  MergeAndApply,  // merge the line's stored states, emit and write
  Apply,          // only write
};

NORMOPS_INLINE bool folds(Phase phase) { return phase == Phase::Whole || phase == Phase::Fold; }

// The second read starts where the first ended, which is what the L2 cache still holds.
NORMOPS_KERNEL_CODE unsigned block_number(Phase phase) {
  return folds(phase) ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
}

struct DevicePass : Pass {
  static constexpr bool kRunsWhole = true;  // if not, it needs neither `emit` nor `finish`
  // In a block of rows. Fewer leave each more registers, and split shorter rows.
  static constexpr int kMostThreads = kMostRowThreads;

  template <class Slice>
  NORMOPS_KERNEL_CODE void prefetch(const Slice& /*slice*/) const {}
};

template <bool kReadsGrad, class Io>
inline constexpr int kThreadPacks =
    kThreadBytes / Io::kPack / (sizeof(typename Io::S) + (kReadsGrad ? sizeof(typename Io::G) : 0));

// In a tile, the result replaces the source if it is of the same type.
template <class Op, class Io>
inline constexpr bool kSeparateResult =
    Op::kWrites && !std::is_same_v<typename Io::S, typename Io::R>;

template <class Op, class Io>
Footprint footprint_of(const Io& io) {
  constexpr int kSource = sizeof(typename Io::S);
  constexpr int kResult = kSeparateResult<Op, Io> ? sizeof(typename Io::R) : 0;
  return {Io::kPack,     kThreadPacks<Op::kReadsGrad, Io>,
          kSource,       (Op::kReadsGrad ? 2 : 1) * kSource + kResult,
          io.skew,       Op::kMostThreads,
          Op::kRunsWhole};
}

// Where a slice lies. A thread beyond the last line gets an empty slice of a line that exists, so
// that it can take part in every barrier and shuffle.
struct SlicePlace {
  int64_t line, first_row;
  int rows;
  bool leads;  // true in one thread of each slice that is not empty
};

}  // namespace normops::cuda
