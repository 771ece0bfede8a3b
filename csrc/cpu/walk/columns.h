// Lanes along the inner dim, for inner sizes of at least one vector.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/chunk_states.h"
#include "cpu/walk/ragged_rows.h"
#include "cpu/walk/row_by_row.h"

namespace normops::cpu::NORMOPS_ISA {

// A chunk's slices are merged one after another, so this bounds the rounding error.
inline constexpr int64_t kChunkRows = 32 * kColumnRows;
// A tile should still be in the L2 cache for its second pass, unless that makes its rows so short
// that the prefetcher never gets going.
inline constexpr int64_t kTileElements = 65536;
inline constexpr int64_t kLeastTileColumns = 512;
// With no second pass, only the states need to stay in cache.
inline constexpr int64_t kReduceTileColumns = 2048;

template <class Op>
constexpr int64_t small_sample_bytes() {
  if constexpr (Op::kMaps) {
    if (Op::kHasShortcut) {
      return 36 << 10;  // an exponential saved pays for some misses
    }
  }
  return 24 << 10;
}

// Whether columns of more than kColumnRows are best taken whole too. That saves a tile's merges and
// lets an op take its shortcut, but the source must stay in the L1 cache.
template <class Op, class Io>
bool is_small_sample(const Geometry& geometry) {
  return geometry.reduced <= TallColumnSlice<typename Io::V>::kMostRows &&
         geometry.reduced * geometry.inner <=
             small_sample_bytes<Op>() / int64_t{sizeof(*Io::source)};
}

// The steps down a column share no cache line, so each prefetches as a row's first step does.
template <class Io>
struct ColumnBuffers : Io {
  NORMOPS_INLINE void begin_slow_step(Position at) const {
    Io::begin_slow_step({at.offset, at.lanes, 0});
  }
  NORMOPS_INLINE void prefetch_result(Position at) const {
    Io::prefetch_result({at.offset, at.lanes, 0});
  }
};

// Each strip is one slice, and a last one reaches back to be whole. With more rows than the
// hardware prefetcher follows, each must prefetch its share of the next sample.
template <bool kIsTall, class Op, class Io>
void walk_whole_columns(const Geometry geometry, const Io io, const Op& op) {
  using V = typename Io::V;
  using Slice = std::conditional_t<kIsTall, TallColumnSlice<V>, ColumnSlice<V>>;
  // A strip that reaches back goes with the one before, so that one thread writes what they share.
  const int64_t strips = geometry.inner / kWidth<V>;
  const int64_t last = geometry.inner - kWidth<V>;
  const int64_t sample = geometry.reduced * geometry.inner;
  const auto run_strips = [&](int64_t begin, int64_t end) {
    int64_t outer = begin / strips;
    int64_t column = begin % strips * kWidth<V>;
    for (int64_t strip = begin; strip < end;) {
      const Lookahead next{kIsTall, (outer + 1) * sample + column * geometry.reduced};
      const ColumnSlice<V> slice{
          outer * sample + column, geometry.inner, 0, geometry.reduced, kWidth<V>, next, kWidth<V>};
      run_whole(op, Slice{slice}, ColumnBuffers<Io>{io},
                {outer * geometry.inner + column, 1, kWidth<V>});
      if (column == last) {
        column = 0;
        ++outer;
        ++strip;
      } else if (column + kWidth<V> > last) {
        column = last;
      } else {
        column += kWidth<V>;
        ++strip;
      }
    }
  };
  parallel_for(geometry.outer * strips, geometry.reduced * kWidth<V>, run_strips);
}

template <class Op, class Io>
void walk_column_tiles(const Geometry geometry, const Io io, const Op& op) {
  using V = typename Io::V;
  const int64_t widest =
      larger(Op::kMaps ? kLeastTileColumns : kReduceTileColumns, kTileElements / geometry.reduced);
  const int64_t strips = divide_up(geometry.inner, divide_up(geometry.inner, widest) * kWidth<V>);
  const int64_t tile_columns = strips * kWidth<V>;
  const int64_t tiles = divide_up(geometry.inner, tile_columns);
  const int64_t chunks = divide_up(geometry.reduced, kChunkRows);
  const auto tile_of = [&](int64_t unit, int64_t chunk) {
    const int64_t row = chunk * kChunkRows;
    const int64_t column = unit % tiles * tile_columns;
    return Tile{(unit / tiles * geometry.reduced + row) * geometry.inner + column, geometry.inner,
                row, smaller(kChunkRows, geometry.reduced - row),
                smaller(tile_columns, geometry.inner - column)};
  };
  const auto states_of = [&](const Tile& tile) {
    return ChunkStates<Op>(chunks, divide_up(tile.columns, kWidth<V>));
  };

  const auto fold = [&](int64_t unit, int64_t chunk, void* workspace) {
    const Tile tile = tile_of(unit, chunk);
    auto* running = states_of(tile).of_chunk(workspace, chunk);
    for_each_column_slice<V>(tile, [&, io](const auto& slice, int64_t strip) NORMOPS_BODY {
      auto state = op.fold(slice, io);  // if const, GCC copies it through memory in halves
      if (slice.first_row != tile.first_row) {
        state = merge(running[strip], state);
      }
      running[strip] = state;
    });
  };
  const auto finish = [&](int64_t unit, void* workspace) {
    const int64_t first_slot = unit / tiles * geometry.inner + unit % tiles * tile_columns;
    const Tile tile = tile_of(unit, 0);
    states_of(tile).finish(op, workspace, [&](int64_t index) {
      const Strip strip = strip_of<V>(tile, index);
      return Slots{first_slot + strip.column, 1, strip.lanes};
    });
  };
  const auto apply = [&](int64_t unit, int64_t chunk, void* workspace) {
    if constexpr (Op::kMaps) {
      const Tile tile = tile_of(unit, chunk);
      const auto* factors = states_of(tile).factors(workspace);
      const auto write = [&, io](const auto& slice, int64_t strip)
                             NORMOPS_BODY { apply_to_slice(op, factors[strip], slice, io); };
      // An op with a shortcut has an `apply` that is bound by arithmetic.
      if constexpr (!Op::kHasShortcut) {
        const auto value = [&, io](int64_t /*row*/, int64_t strip, Position at)
                               NORMOPS_BODY { return op.apply(factors[strip], io, at); };
        if (streams_ragged_rows(tile, io)) {
          return stream_ragged_rows(tile, io, value);
        }
        if (should_write_row_by_row(tile, io)) {
          return write_row_by_row(tile, io, value);
        }
      }
      constexpr bool kCopiesLines = Io::kStoresPerLine == 1 && !Op::kHasShortcut;
      for_each_column_slice<V, kCopiesLines ? kCopiedRows : kCrowdedRows>(tile, write);
    }
  };
  const size_t bytes = ChunkStates<Op>(chunks, strips).bytes();
  run_phases({geometry.outer * tiles, chunks, geometry.reduced * tile_columns, bytes},
             {nullptr, fold, finish, Op::kMaps ? ChunkPhase(apply) : nullptr});
}

}  // namespace normops::cpu::NORMOPS_ISA
