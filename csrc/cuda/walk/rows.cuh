// Contiguous lines. A team of threads loads its line, or a chunk of it, into registers once.
#pragma once

#include "cuda/walk/registers.cuh"

namespace normops::cuda {

template <class Op, class Io>
struct RowKernel {
  using Plan = RowPlan;
  using State = typename Op::State;
  using Held = Registers<Op, Io>;
  static constexpr int kMostThreads = Op::kMostThreads;
  static constexpr int kLeastBlocks = kMostThreads == kBlockThreads ? 3 : 1;

  Op op;
  Io io;
  Geometry geometry;
  RowPlan plan;
  Phase phase;
  State* partials;  // [lines, chunks]

  // Found anew each time, which leaves the registers to the row.
  NORMOPS_KERNEL_CODE Seat seat() const {
    const int thread = opaque(static_cast<int>(threadIdx.x));
    const auto block = static_cast<unsigned>(opaque(static_cast<int>(block_number(phase))));
    if (plan.team <= kWarp) {
      const int64_t line = (int64_t{block} * blockDim.x + thread) >> (__ffs(plan.team) - 1);
      const bool exists = line < geometry.outer;
      return {exists ? line : 0, 0, exists, thread & (plan.team - 1), 0};
    }
    const auto chunks = static_cast<unsigned>(plan.chunks);
    const unsigned line = chunks == 1 ? block : block / chunks;
    return {line, static_cast<int>(block - line * chunks), true, thread, 0};
  }

  NORMOPS_KERNEL_CODE auto slice_finder() const {
    return [this] { return typename Held::Slice(seat(), plan, geometry.reduced); };
  }

  NORMOPS_KERNEL_CODE void run() const {
    if (phase == Phase::Fold) {
      let_next_launch_start();
    } else if (plan.grid.cluster_blocks > 1) {
      announce_to_cluster();
    }
    typename Held::Slice slice(seat(), plan, geometry.reduced);
    if (!folds(phase) || Op::kIsExact) {
      slice.line_up(io);
    }
    // NOLINTNEXTLINE(misc-const-correctness): some passes load it again
    Held held(io, slice, slice_finder());
    op.prefetch(slice);
    // What is kept takes the place of the source, and so must be no wider.
    if constexpr (Op::kKeeps && std::is_floating_point_v<typename Io::S>) {
      if (plan.chunks == 1 && !plan.is_ragged) {
        return op.run_keeping(slice_finder()(), held);
      }
    }

    State state{};  // NOLINT(misc-const-correctness): unless the pass does not fold
    if (!folds(phase)) {
      await_earlier_launch();
    } else if constexpr (Op::kFolds) {
      state = op.fold(slice, held);
    }
    if (phase == Phase::Fold) {
      if (const Seat own = seat(); own.leads()) {
        partials[own.line * plan.chunks + own.chunk] = state;
      }
    } else if constexpr (Op::kRunsWhole) {
      finish(state, held);
    } else {
      op.write(slice, held, op.recall(slice.line));
    }
  }

  // `state` is this chunk's, if it was folded in this launch.
  NORMOPS_KERNEL_CODE void finish(State state, Held& held) const {
    if (phase != Phase::Apply) {
      if (const auto chunks = static_cast<int>(plan.chunks); chunks > 1) {
        const Seat own = seat();
        state = merge_stored(phase == Phase::Whole ? share_in_cluster(state, own.chunk, chunks)
                                                   : partials + own.line * chunks,
                             chunks);
      }
      if (const Seat own = seat(); own.leads() && own.chunk == 0) {
        op.emit(state, own.line);
      }
    }
    if constexpr (Op::kWrites) {
      const int64_t line = seat().line;
      const auto factors = phase == Phase::Apply ? op.recall(line) : op.finish(state, line);
      op.write(held.line_up(io, slice_finder(), phase == Phase::Whole), held, factors);
    }
  }
};

}  // namespace normops::cuda
