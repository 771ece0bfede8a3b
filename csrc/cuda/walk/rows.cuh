// Contiguous lines. A team of threads loads its line, or a chunk of it, into registers once.
#pragma once

#include "cuda/walk/registers.cuh"

namespace normops::cuda {

template <class Op, class Io>
struct RowKernel {
  using Plan = RowPlan;
  static constexpr int kMostThreads = kMostTeam<Op>;
  static constexpr int kLeastBlocks = kMostThreads == kBlockThreads ? 3 : 1;

  Op op;
  Io io;
  Geometry geometry;
  RowPlan plan;
  Phase phase;
  typename Op::State* partials;

  NORMOPS_KERNEL_CODE Seat seat_in(unsigned block) const {
    const int thread = static_cast<int>(threadIdx.x);
    if (plan.team <= kWarp) {
      const int64_t line = (int64_t{block} * blockDim.x + thread) >> (__ffs(plan.team) - 1);
      return {line, 0, line < geometry.outer, thread & (plan.team - 1), 0};
    }
    const auto chunks = static_cast<unsigned>(plan.chunks);
    const unsigned line = chunks == 1 ? block : block / chunks;
    return {line, static_cast<int>(block - line * chunks), true, thread, 0};
  }

  NORMOPS_KERNEL_CODE void run() const {
    using Held = Registers<Op, Io>;
    const Seat seat = seat_in(block_number(phase));
    const typename Held::Slice slice(seat, plan, geometry.reduced, io);
    const Held held(io, slice);
    // What the shortcut keeps takes the place of the source, and so must be no wider.
    if constexpr (Op::kHasShortcut && std::is_floating_point_v<typename Io::S>) {
      if (plan.chunks == 1) {
        return op.map_whole(slice, held);
      }
    }
    run_phase(op, phase, slice, held, partials, seat.line * plan.chunks + seat.chunk);
  }
};

}  // namespace normops::cuda
