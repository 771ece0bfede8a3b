// Lanes along the reduced dim: contiguous rows, and inner sizes below the vector width.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/chunk_states.h"

namespace normops::cpu::NORMOPS_ISA {

// A ReduceOp has no second pass to stay in cache for, and nothing to round.
inline constexpr int64_t kReduceSteps = 2048;

// Rows of one slice each. They take each pass in batches that fit the L1 cache together.
template <class Op, class Io, class Lanes>
void walk_whole_rows(const Geometry geometry, Io io, const Op& op, const Lanes& lanes) {
  using V = typename Io::V;
  const int64_t row_elements = geometry.reduced * geometry.inner;
  const int64_t steps = divide_up(geometry.reduced, lanes.rows_per_step());
  const auto batch = larger<int64_t>(1, smaller<int64_t>(kBatchLines, kMapSteps / 2 / steps));
  io.ahead = prefetch_distance(row_elements);
  parallel_for(geometry.outer, row_elements, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += batch) {
      const auto line = [&](int64_t i) NORMOPS_BODY {
        const int64_t row = first + i;
        return std::pair{RowSlice<V, Lanes>{lanes, row * row_elements, 0, geometry.reduced},
                         Slots{row * geometry.inner, 1, lanes.inner()}};
      };
      run_batch(op, smaller(batch, end - first), steps, line, Io{io});
    }
  });
}

template <class Op, class Io, class Lanes>
void walk_rows(const Geometry geometry, Io io, const Op& op, const Lanes& lanes) {
  using V = typename Io::V;
  const int64_t chunk_rows = (Op::kMaps ? kMapSteps : kReduceSteps) * lanes.rows_per_step();
  if (geometry.reduced <= chunk_rows) {
    return walk_whole_rows(geometry, io, op, lanes);
  }

  const int64_t row_elements = geometry.reduced * geometry.inner;
  const int64_t chunks = divide_up(geometry.reduced, chunk_rows);
  const ChunkStates<Op> states(chunks, 1);
  Io later_io = io;
  io.ahead = kPrefetchElements;
  later_io.ahead = prefetch_distance(row_elements);
  const auto part = [&](int64_t row, int64_t chunk) {
    return RowSlice<V, Lanes>{lanes, row * row_elements, 0, geometry.reduced}.part(
        chunk * chunk_rows, chunk_rows);
  };
  const auto fold = [&](int64_t row, int64_t chunk, void* workspace) {
    *states.of_chunk(workspace, chunk) = op.fold(part(row, chunk), Io{io});
  };
  const auto finish = [&](int64_t row, void* workspace) {
    states.finish(op, workspace,
                  [&](int64_t /*strip*/) { return Slots{row * geometry.inner, 1, lanes.inner()}; });
  };
  const auto apply = [&](int64_t row, int64_t chunk, void* workspace) {
    if constexpr (Op::kMaps) {
      apply_to_slice(op, *states.factors(workspace), part(row, chunk), Io{later_io});
    }
  };
  run_phases({geometry.outer, chunks, row_elements, states.bytes()},
             {nullptr, fold, finish, Op::kMaps ? ChunkPhase(apply) : nullptr});
}

}  // namespace normops::cpu::NORMOPS_ISA
