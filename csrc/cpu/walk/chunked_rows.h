// Rows that are too long for one slice.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/chunk_states.h"
#include "cpu/walk/flat_columns.h"

namespace normops::cpu::NORMOPS_ISA {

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
  later_io.ahead = io.prefetch_distance(rows.row_elements());
  const auto fold = [&](int64_t row, int64_t chunk, void* workspace) {
    *states.of_chunk(workspace, chunk) = op.fold(rows.part(row, chunk).prefetching(), Io{io});
  };
  const auto finish = [&](int64_t row, void* workspace) {
    states.finish(op, workspace, [&](int64_t /*strip*/) { return rows.slots(row); });
  };
  const auto apply = [&](int64_t row, int64_t chunk, void* workspace) {
    if constexpr (Op::kMaps) {
      const auto part = rows.part(row, chunk);
      const auto* factors = states.factors(workspace);
      if constexpr (can_write_flat<Op, Io>() && !decltype(part)::kIsPlain) {
        if (io.streams && part.rows >= kWidth<typename Io::V>) {
          return write_flat_block(op, io, part.offset, part.rows, rows.geometry.inner,
                                  [&](auto table) { table.set_packed(rows.lanes, *factors); });
        }
      }
      apply_to_slice(op, *factors, part, Io{later_io});
    }
  };
  run_phases(rows.workload(states.bytes()),
             {nullptr, fold, finish, Op::kMaps ? ChunkPhase(apply) : nullptr});
}

// Whether a long row's values should wait to be scaled, or be computed again. Both give the same
// bits, so the choice may depend on the batch.
template <class Io, class Rows>
bool should_keep_rows(const Rows& rows, const Io& io) {
  if constexpr (sizeof(*io.result) == 2) {
    return can_keep_in_scratch(rows.workload(0));
  } else {
    // They must not go out to memory. Nor can they stream, which costs more than AVX-512's
    // exponential does.
    return rows.row_elements() <= 1 << 21 && !(io.streams && Lanes<typename Io::V>::kNativeScale);
  }
}

// As walk_chunked_rows, for an op with a shortcut. Its values wait in the result, or in the
// workspace if 16 bits would round them.
template <class Op, class Io, class Rows>
void walk_kept_rows(const Rows rows, Io io, const Op& op) {
  using V = typename Io::V;
  using State = typename Op::State;
  constexpr bool kKeepsInResult = sizeof(*io.result) == sizeof(float);
  const int64_t length = rows.row_elements();
  const bool keeps = should_keep_rows(rows, io);
  const ChunkStates<Op> states(rows.chunks(), 1);
  const auto unmerged = [&](void* workspace) {
    return reinterpret_cast<State*>(static_cast<char*>(workspace) + states.bytes());
  };
  const auto kept_row = [&](int64_t row, void* workspace) {
    return kKeepsInResult ? reinterpret_cast<float*>(io.result + row * length)
                          : reinterpret_cast<float*>(unmerged(workspace) + rows.chunks());
  };
  Io later_io = io;
  io.ahead = kPrefetchElements;
  later_io.ahead = io.prefetch_distance(length);
  later_io.streams = io.streams && !(keeps && kKeepsInResult);

  const auto fold = [&](int64_t row, int64_t chunk, void* workspace) {
    const auto put = [kept = kept_row(row, workspace), first = row * length](Position at, V value)
                         NORMOPS_BODY {
                           at.offset -= first;
                           Io::prefetch_from(kept, at, kNearElements);
                           store(kept + at.offset, value, at.lanes);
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
    const float* kept = kept_row(row, workspace);
    const int64_t first = row * length;
    write_slice(rows.part(row, chunk), Io{later_io}, [&](Position at) NORMOPS_BODY {
      return load(kept + (at.offset - first), at.lanes) * factors.scale;
    });
  };
  const size_t kept_bytes = keeps && !kKeepsInResult ? length * sizeof(float) : 0;
  run_phases(rows.workload(states.bytes() + rows.chunks() * sizeof(State) + kept_bytes),
             {nullptr, fold, finish, apply});
}

}  // namespace normops::cpu::NORMOPS_ISA
