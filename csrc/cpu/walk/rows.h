// Lanes along the reduced dim: contiguous rows, and inner sizes below the vector width.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/chunked_rows.h"
#include "cpu/walk/flat_columns.h"
#include "cpu/walk/streamed_rows.h"

namespace normops::cpu::NORMOPS_ISA {

// Rows of one slice each, which take each pass in batches.
template <class Op, class Io, class V>
void walk_whole_rows(const Geometry geometry, const Io io, const Op& op, PlainLanes<V> /*lanes*/) {
  parallel_for(geometry.outer, geometry.reduced, [&](int64_t begin, int64_t end) {
    const Io own_io = io;
    map_row_range(op, begin, end, geometry.reduced, own_io,
                  [&](const RowSlice<V>& row, const auto& value)
                      NORMOPS_BODY { write_cheap_slice(row, own_io, value); });
  });
}

template <class Op, class Io, class V>
void walk_whole_rows(const Geometry geometry, const Io io, const Op& op,
                     const PackedLanes<V>& lanes) {
  const int64_t row_elements = geometry.reduced * geometry.inner;
  const auto lines_from = [&](int64_t first) NORMOPS_BODY {
    return [&, first](int64_t i) NORMOPS_BODY {
      // A slow fold prefetches by itself.
      return std::pair{RowSlice<V, PackedLanes<V>>{lanes, (first + i) * row_elements, 0,
                                                   geometry.reduced, !Op::kFoldsSlowly},
                       Slots{(first + i) * geometry.inner, 1, lanes.inner()}};
    };
  };
  if constexpr (can_write_flat<Op, Io>()) {
    const auto fill = [&](int64_t first, int64_t count, char* tables) {
      finish_batch(op, count, lines_from(first), Io{io}, [&](int64_t i, auto factors) NORMOPS_BODY {
        FactorTable<V, typename Op::Factors>(tables, i, geometry.inner).set_packed(lanes, factors);
      });
    };
    if (io.streams) {
      return map_flat_samples(geometry, io, op, fill);
    }
  }
  const int64_t steps = divide_up(geometry.reduced, lanes.rows_per_step());
  const int64_t batch = lines_per_batch<Op, Io>(steps, kBatchLines);
  parallel_for(geometry.outer, row_elements, [&](int64_t begin, int64_t end) {
    const Io own_io = io;
    for (int64_t first = begin; first < end; first += batch) {
      run_batch(op, smaller(batch, end - first), steps, lines_from(first), own_io);
    }
  });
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
    if constexpr (Io::kFetchesNear && kIsPlain) {
      io.ahead = rows_per_batch<Op, Io>(geometry.reduced) * geometry.reduced;
    } else {
      io.ahead = io.prefetch_distance(geometry.reduced * geometry.inner);
    }
    return walk_whole_rows(geometry, io, op, lanes);
  }
  const ChunkedRows<typename Io::V, Lanes> rows{
      geometry, lanes, (Op::kMaps ? kMapSteps : kReduceSteps) * lanes.rows_per_step()};
  // float64's bound has no room for a second subtraction.
  if constexpr (Op::kHasShortcut && kIsFloat32<typename Io::V> && kIsPlain) {
    walk_kept_rows(rows, io, op);
  } else {
    walk_chunked_rows(rows, io, op);
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
