// Lanes along the reduced dim: contiguous rows, and inner sizes below the vector width.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/chunk_states.h"

namespace normops::cpu::NORMOPS_ISA {

// A ReduceOp has no second pass to stay in cache for, and nothing to round.
inline constexpr int64_t kReduceSteps = 2048;

template <class Op, class Io>
void walk_rows(const Geometry geometry, const Io io, const Op& op) {
  using V = typename Io::V;
  const RowLanes<V> lanes(geometry.inner);
  const int64_t row_elements = geometry.reduced * geometry.inner;
  const int64_t chunk_rows = (Op::kMaps ? kMapSteps : kReduceSteps) * lanes.rows_per_step();
  const auto whole_row = [&](int64_t row) {
    return RowSlice<V>{lanes, row * row_elements, 0, geometry.reduced};
  };
  const auto slots = [&](int64_t row) { return Slots{row * geometry.inner, 1, lanes.inner()}; };

  if (geometry.reduced <= chunk_rows) {
    parallel_for(geometry.outer, row_elements, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        run_whole(op, whole_row(row), Io{io}, slots(row));
      }
    });
    return;
  }

  const int64_t chunks = divide_up(geometry.reduced, chunk_rows);
  const ChunkStates<Op> states(chunks, 1);
  const auto part = [&](int64_t row, int64_t chunk) {
    return whole_row(row).part(chunk * chunk_rows, chunk_rows);
  };
  const auto fold = [&](int64_t row, int64_t chunk, void* workspace) {
    *states.of_chunk(workspace, chunk) = op.fold(part(row, chunk), Io{io});
  };
  const auto finish = [&](int64_t row, void* workspace) {
    states.finish(op, workspace, [&](int64_t /*strip*/) { return slots(row); });
  };
  const auto apply = [&](int64_t row, int64_t chunk, void* workspace) {
    if constexpr (Op::kMaps) {
      apply_to_slice(op, *states.factors(workspace), part(row, chunk), Io{io});
    }
  };
  run_phases({geometry.outer, chunks, row_elements, states.bytes()},
             {nullptr, fold, finish, Op::kMaps ? ChunkPhase(apply) : nullptr});
}

}  // namespace normops::cpu::NORMOPS_ISA
