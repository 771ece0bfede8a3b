// Lanes along the reduced dim: contiguous rows, and inner sizes below the vector width.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/chunked_rows.h"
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
          // A slow fold prefetches by itself.
          return std::pair{RowSlice<V, Lanes>{lanes, row * row_elements, 0, geometry.reduced,
                                              /*prefetches=*/!Op::kFoldsSlowly},
                           Slots{row * geometry.inner, 1, lanes.inner()}};
        };
        run_batch(op, smaller(batch, end - first), steps, line, own_io);
      }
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
