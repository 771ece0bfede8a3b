// Columns for an op with a shortcut, where they are too far apart to be taken whole as they lie.
// A tile is copied so that each strip is contiguous, which costs less than a second exponential.
#pragma once

#include "cpu/walk/batch.h"
#include "cpu/walk/row_by_row.h"

namespace normops::cpu::NORMOPS_ISA {

// The copy stays in the L2 cache. Half of this or twice as much was up to 20% slower.
inline constexpr int64_t kKeptVectors = 4096;

// More rows would leave a tile too narrow, and a strip's sums too inexact. With AVX-512, an
// exponential costs less than copying long rows of wide elements does.
template <class Io>
bool should_keep_columns(const Geometry& geometry) {
  using V = typename Io::V;
  constexpr bool kCopyIsDear = Lanes<V>::kNativeScale && sizeof(*Io::result) > 2;
  return geometry.reduced <= kMapSteps && (!kCopyIsDear || geometry.inner <= 8 * kWidth<V>);
}

// A strip's rows, one vector after another.
template <class V>
struct CopiedStrip : RowSlice<V> {
  template <class State, class Absorb>
  NORMOPS_INLINE State reduce(State empty, const Absorb& absorb) const {
    return this->reduce_by_lane(empty, absorb);
  }
};

// Each strip's rows are followed by its scale. An odd distance spreads strips over the cache sets.
inline int64_t strip_pitch(int64_t rows) { return (rows + 1) | 1; }

template <class Op, class Io, class V>
void map_kept_tile(const Tile tile, const Io io, const Op& op, V* kept) {
  const int64_t pitch = strip_pitch(tile.rows);
  for_each_column_slice<V>(tile, [&](const auto& slice, int64_t strip) NORMOPS_BODY {
    V* band = kept + strip * pitch + slice.first_row;
    slice.for_each_run([&](const auto& run) NORMOPS_BODY {
      unrolled<sizeof run / sizeof(Position)>(
          [&](int i) NORMOPS_BODY { band[run[i].step] = io.source_at(run[i]); });
    });
  });

  const CopiedStrip<V> slice{{{}, 0, 0, tile.rows * kWidth<V>}};
  for (int64_t strip = 0; strip < divide_up(tile.columns, kWidth<V>); ++strip) {
    V* own = kept + strip * pitch;
    const auto copy = columns_as_buffers<V>(own, nullptr);
    own[tile.rows] = op.keep_with(slice, copy, op.survey(slice, copy),
                                  [&](Position at, V value) NORMOPS_BODY { own[at.step] = value; });
  }

  if (streams_row_by_row(tile, io)) {
    const auto value = [&](int64_t row, int64_t strip, Position /*at*/) NORMOPS_BODY {
      const V* own = kept + strip * pitch;
      return own[row] * own[tile.rows];
    };
    return write_row_by_row(tile, io, value);
  }
  const auto write = [&](const auto& band, int64_t strip) NORMOPS_BODY {
    const V* own = kept + strip * pitch;
    op.write_kept(band, io, own[tile.rows], own + band.first_row);
  };
  for_each_column_slice<V, kCrowdedRows>(tile, write);
}

template <class Op, class Io>
void walk_kept_columns(const Geometry geometry, const Io io, const Op& op) {
  using V = typename Io::V;
  const int64_t whole_lines = kKeptVectors / geometry.reduced / kMostStripsPerLine;
  const int64_t width = smaller(whole_lines * kMostStripsPerLine * kWidth<V>, geometry.inner);
  const int64_t tiles = divide_up(geometry.inner, width);
  parallel_for(geometry.outer * tiles, geometry.reduced * width, [&](int64_t begin, int64_t end) {
    const Scratch kept(divide_up(width, kWidth<V>) * strip_pitch(geometry.reduced) * sizeof(V));
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t column = unit % tiles * width;
      const Tile tile{unit / tiles * geometry.reduced * geometry.inner + column, geometry.inner, 0,
                      geometry.reduced, smaller(width, geometry.inner - column)};
      map_kept_tile(tile, io, op, kept.as<V>());
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
