// Lanes along the reduced dim: contiguous rows, and inner sizes below the vector width.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/chunk_states.h"
#include "cpu/walk/streamed_rows.h"

namespace normops::cpu::NORMOPS_ISA {

// Rows of one slice each, which take each pass in batches.
template <class Op, class Io, class Lanes>
void walk_whole_rows(const Geometry geometry, Io io, const Op& op,
                     [[maybe_unused]] const Lanes& lanes) {
  using V = typename Io::V;
  const int64_t row_elements = geometry.reduced * geometry.inner;
  io.ahead = prefetch_distance(row_elements);
  parallel_for(geometry.outer, row_elements, [&](int64_t begin, int64_t end) {
    const Io own_io = io;
    if constexpr (RowSlice<V, Lanes>::kIsPlain) {
      map_row_range(op, begin, end, row_elements, own_io,
                    [&](const RowSlice<V>& row, const auto& value)
                        NORMOPS_BODY { write_cheap_slice(row, own_io, value); });
    } else {
      const int64_t steps = divide_up(geometry.reduced, lanes.rows_per_step());
      const int64_t batch = lines_per_batch<Op, Io>(steps, kBatchLines);
      for (int64_t first = begin; first < end; first += batch) {
        const auto line = [&](int64_t i) NORMOPS_BODY {
          const int64_t row = first + i;
          return std::pair{RowSlice<V, Lanes>{lanes, row * row_elements, 0, geometry.reduced},
                           Slots{row * geometry.inner, 1, lanes.inner()}};
        };
        run_batch(op, smaller(batch, end - first), steps, line, own_io);
      }
    }
  });
}

// Rows cut into chunks, which are the slices.
template <class V, class Lanes>
struct ChunkedRows {
  Geometry geometry;
  const Lanes& lanes;
  int64_t chunk_rows;

  int64_t row_elements() const { return geometry.reduced * geometry.inner; }
  int64_t chunks() const { return divide_up(geometry.reduced, chunk_rows); }
  Slots slots(int64_t row) const { return {row * geometry.inner, 1, lanes.inner()}; }

  Workload workload(size_t workspace_bytes) const {
    return {geometry.outer, chunks(), row_elements(), workspace_bytes};
  }

  NORMOPS_INLINE RowSlice<V, Lanes> part(int64_t row, int64_t chunk) const {
    return RowSlice<V, Lanes>{lanes, row * row_elements(), 0, geometry.reduced}.part(
        chunk * chunk_rows, chunk_rows);
  }
};

template <class Op, class Io, class Rows>
void walk_chunked_rows(const Rows rows, Io io, const Op& op) {
  const ChunkStates<Op> states(rows.chunks(), 1);
  Io later_io = io;
  io.ahead = kPrefetchElements;
  later_io.ahead = prefetch_distance(rows.row_elements());
  const auto fold = [&](int64_t row, int64_t chunk, void* workspace) {
    *states.of_chunk(workspace, chunk) = op.fold(rows.part(row, chunk).prefetching(), Io{io});
  };
  const auto finish = [&](int64_t row, void* workspace) {
    states.finish(op, workspace, [&](int64_t /*strip*/) { return rows.slots(row); });
  };
  const auto apply = [&](int64_t row, int64_t chunk, void* workspace) {
    if constexpr (Op::kMaps) {
      apply_to_slice(op, *states.factors(workspace), rows.part(row, chunk), Io{later_io});
    }
  };
  run_phases(rows.workload(states.bytes()),
             {nullptr, fold, finish, Op::kMaps ? ChunkPhase(apply) : nullptr});
}

// The same for an op with a shortcut, whose values can wait in the result to be scaled. Without
// `keeps` they are computed again, to the same bits, so that choice may depend on the batch.
template <class Op, class Io, class Rows>
void walk_kept_rows(const Rows rows, Io io, const Op& op, bool keeps) {
  using V = typename Io::V;
  using State = typename Op::State;
  const ChunkStates<Op> states(rows.chunks(), 1);
  const auto unmerged = [&](void* workspace) {
    return reinterpret_cast<State*>(static_cast<char*>(workspace) + states.bytes());
  };
  Io later_io = io;
  io.ahead = kPrefetchElements;
  later_io.ahead = prefetch_distance(rows.row_elements());
  const auto fold = [&](int64_t row, int64_t chunk, void* workspace) {
    const auto put = [io](Position at, V value) NORMOPS_BODY {
      Io::prefetch_from(io.result, at, kResultAhead);
      store(io.result + at.offset, value, at.lanes);
    };
    *states.of_chunk(workspace, chunk) = unmerged(workspace)[chunk] =
        keeps ? op.fold_keeping(rows.part(row, chunk), Io{io}, put)
              : op.fold(rows.part(row, chunk).prefetching(), Io{io});
  };
  const auto finish = [&](int64_t row, void* workspace) {
    states.finish(op, workspace, [&](int64_t /*strip*/) { return rows.slots(row); });
  };
  const auto apply = [&](int64_t row, int64_t chunk, void* workspace) {
    const auto factors = op.factors_of_part(*states.factors(workspace), unmerged(workspace)[chunk]);
    if (!keeps) {
      return apply_to_slice(op, factors, rows.part(row, chunk), Io{later_io});
    }
    const Buffers<ScalarOf<V>> kept{io.result, nullptr, io.result};
    write_slice(rows.part(row, chunk), kept,
                [&](Position at) NORMOPS_BODY { return kept.source_at(at) * factors.scale; });
  };
  run_phases(rows.workload(states.bytes() + rows.chunks() * sizeof(State)),
             {nullptr, fold, finish, apply});
}

// Keeping takes a float32 result: 16 bits would round the values, and float64's bound has no room
// for a second subtraction.
template <class Op, class Io>
constexpr bool can_keep_in_result() {
  if constexpr (Op::kMaps) {
    return Op::kHasShortcut && sizeof(*Io::result) == sizeof(float);
  }
  return false;
}

template <class Op, class Io, class Lanes>
void walk_rows(const Geometry geometry, Io io, const Op& op, const Lanes& lanes) {
  constexpr bool kIsPlain = RowSlice<typename Io::V, Lanes>::kIsPlain;
  if constexpr (can_stream_rows<Op, Io>() && kIsPlain) {
    if (walk_streamed_rows(geometry, io, op)) {
      return;
    }
  }
  if (geometry.reduced <= most_whole_steps<Op, Io>() * lanes.rows_per_step()) {
    return walk_whole_rows(geometry, io, op, lanes);
  }
  const ChunkedRows<typename Io::V, Lanes> rows{
      geometry, lanes, (Op::kMaps ? kMapSteps : kReduceSteps) * lanes.rows_per_step()};
  if constexpr (can_keep_in_result<Op, Io>() && kIsPlain) {
    constexpr int64_t kMostCached = 1 << 20;  // the kept values must not go out to memory
    if (geometry.reduced <= kMostCached) {
      // They cannot stream, which costs more than AVX-512's exponential does.
      const bool recomputes = io.streams && normops::Lanes<typename Io::V>::kNativeScale;
      return walk_kept_rows(rows, io, op, /*keeps=*/!recomputes);
    }
  }
  walk_chunked_rows(rows, io, op);
}

}  // namespace normops::cpu::NORMOPS_ISA
