// Lanes along the inner dim, for inner sizes of at least one vector.
#pragma once

#include "cpu/runtime.h"
#include "cpu/walk/chunk_states.h"
#include "cpu/walk/flat_columns.h"
#include "cpu/walk/ragged_rows.h"
#include "cpu/walk/row_by_row.h"

namespace normops::cpu::NORMOPS_ISA {

// A chunk's slices are merged one after another, so this bounds the rounding error.
inline constexpr int64_t kChunkRows = 32 * kColumnRows;
// A tile should still be in the L2 cache for its second pass, unless that makes its rows so short
// that the prefetcher never gets going.
inline constexpr int64_t kTileElements = 65536;
inline constexpr int64_t kLeastTileColumns = 512;
// With no second pass, only the states need to stay in cache. 16-bit lanes take twice as many.
inline constexpr int64_t kReduceTileColumns = 2048;
// A tile is narrowed this far to give an idle thread work.
inline constexpr int64_t kLeastSharedColumns = 256;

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

// A tile's next band crowds the L1 cache, which costs up to 8%.
template <class Io>
struct TileBuffers : Io {
  NORMOPS_INLINE auto source_at(Position at) const {
    return Io::template read<Cache::L2>(this->source, at);
  }
  NORMOPS_INLINE auto grad_at(Position at) const {
    return Io::template read<Cache::L2>(this->grad, at);
  }
};

// All rows of a sample, from `column` on. With more of them than the hardware prefetcher follows,
// each strip must prefetch its share of the next sample.
template <bool kIsTall, class V>
NORMOPS_INLINE auto whole_strip(const Geometry& geometry, int64_t outer, int64_t column) {
  const int64_t sample = geometry.reduced * geometry.inner;
  const Lookahead next{kIsTall, (outer + 1) * sample + column * geometry.reduced};
  return std::conditional_t<kIsTall, TallColumnSlice<V>, ColumnSlice<V>>{ColumnSlice<V>{
      outer * sample + column, geometry.inner, 0, geometry.reduced, kWidth<V>, next, kWidth<V>}};
}

// Each strip is one slice, and a last one reaches back to be whole.
template <bool kIsTall, class Op, class Io>
void walk_whole_columns(const Geometry geometry, const Io io, const Op& op) {
  using V = typename Io::V;
  // A strip that reaches back goes with the one before, so that one thread writes what they share.
  const int64_t strips = geometry.inner / kWidth<V>;
  const int64_t last = geometry.inner - kWidth<V>;
  const auto run_strips = [&](int64_t begin, int64_t end) {
    int64_t outer = begin / strips;
    int64_t column = begin % strips * kWidth<V>;
    for (int64_t strip = begin; strip < end;) {
      run_whole(op, whole_strip<kIsTall, V>(geometry, outer, column), ColumnBuffers<Io>{io},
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

// All tiles but the last have one width. It may depend on the batch and the threads, since each
// lane's arithmetic is its own.
template <class Op, class V>
int64_t strips_per_tile(const Geometry& geometry) {
  constexpr int64_t kReduced = kReduceTileColumns * (sizeof(ScalarOf<V>) == 2 ? 2 : 1);
  const int64_t widest =
      larger(Op::kMaps ? kLeastTileColumns : kReduced, kTileElements / geometry.reduced);
  const int64_t elements = smaller(geometry.reduced, kChunkRows) * geometry.inner;
  const auto chunks = larger<int64_t>(1, geometry.reduced / kChunkRows);  // the full ones
  int64_t tiles = divide_up(geometry.inner, widest);
  while (geometry.inner / (tiles + 1) >= kLeastSharedColumns &&
         leaves_threads_idle(geometry.outer * chunks * tiles, elements / tiles)) {
    ++tiles;
  }
  return divide_up(geometry.inner, tiles * kWidth<V>);
}

// Strips that do not begin at cache lines are slow to store, and cannot stream. Written flat, they
// are up to 20% faster in cache and 35% beyond it, if there are rows enough to pay for the table.
template <class V>
bool should_write_flat(const Geometry& geometry) {
  return geometry.inner % kWidth<V> != 0 && geometry.reduced >= 32;
}

// As walk_whole_columns, where should_write_flat holds.
template <class Op, class Io>
void walk_flat_columns(const Geometry geometry, const Io io, const Op& op) {
  using V = typename Io::V;
  const int64_t last = geometry.inner - kWidth<V>;
  map_flat_samples(geometry, io, op, [&, io](int64_t first, int64_t count, char* tables) {
    for (int64_t i = 0; i < count; ++i) {
      const FactorTable<V, typename Op::Factors> table(tables, i, geometry.inner);
      for (int64_t next = 0; next < geometry.inner; next += kWidth<V>) {
        const int64_t column = smaller(next, last);
        const auto slice = whole_strip</*kIsTall=*/true, V>(geometry, first + i, column);
        table.set_strip(column, op.finish(op.fold(slice, ColumnBuffers<Io>{io})));
      }
    }
  });
}

template <class Op, class Io>
void walk_column_tiles(const Geometry geometry, const Io io, const Op& op) {
  using V = typename Io::V;
  const int64_t chunks = divide_up(geometry.reduced, kChunkRows);
  const int64_t strips = strips_per_tile<Op, V>(geometry);
  const int64_t tile_columns = strips * kWidth<V>;
  const int64_t tiles = divide_up(geometry.inner, tile_columns);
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
      if constexpr (can_write_flat<Op, Io>()) {
        if (tiles == 1 && should_write_flat<V>(geometry)) {
          return write_flat_block(op, io, tile.offset, tile.rows, tile.columns, [&](auto table) {
            for (int64_t strip = 0; strip < strips; ++strip) {
              table.set_strip(strip_of<V>(tile, strip).column, factors[strip]);
            }
          });
        }
      }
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
