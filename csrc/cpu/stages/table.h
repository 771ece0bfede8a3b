// Values that belong to strands or lines, and the steps between the two.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "cpu/simd/memory.h"
#include "cpu/tile.h"

namespace normops::cpu::NORMOPS_ISA {

// A vector's worth of a run, of which the first `lanes` exist.
struct Place {
  int64_t offset;
  int lanes;
};

// A loop is given values that belong to strands, or to positions (see positions.h). Either kind has
// these two, which give a function from a Place to the value that is there:
//
//   along_row(strand)                    for lanes along a strand
//   across_columns(first strand, step)   for lanes across strands
//
// A Table of entries that are vectors V, or structs of nothing but them.
template <class V, class Entry>
struct Entries {
  using S = ScalarOf<V>;
  static constexpr int kFields = kFieldCount<Entry>;
  static constexpr bool kVariesAlongRows = false;

  S* data;
  int64_t pitch;

  static Entries of(Table table) { return {static_cast<S*>(table.data), table.pitch}; }

  // The pitch counts numbers of the compute type, which may be wider than S.
  static Entries made_in(Room& room) {
    constexpr int64_t kBytes = sizeof(S) < sizeof(float) ? sizeof(float) : sizeof(S);
    const int first = std::exchange(room.used, room.used + kFields);
    if (room.used > room.fields) {
      std::abort();  // a pass makes the same tables for any input, so every test would end here
    }
    return {reinterpret_cast<S*>(room.first + first * room.pitch * kBytes), room.pitch};
  }

  Table table() const { return {data, pitch}; }

  // Lane i has entry `first + i`.
  NORMOPS_INLINE Entry from(int64_t first) const {
    return reinterpret<Entry>(array_of<kFields>(
        [&](int field) NORMOPS_BODY { return load_vector<V>(data + field * pitch + first); }));
  }

  // Every lane has the same entry.
  NORMOPS_INLINE Entry spread(int64_t index) const {
    return reinterpret<Entry>(array_of<kFields>(
        [&](int field) NORMOPS_BODY { return splat<V>(data[field * pitch + index]); }));
  }

  NORMOPS_INLINE auto along_row(int64_t strand) const {
    return [own = spread(strand)](Place /*place*/) NORMOPS_BODY { return own; };
  }

  NORMOPS_INLINE auto across_columns(int64_t first, int64_t /*step*/) const {
    return [own = Entries{data + first, pitch}](Place place)
               NORMOPS_BODY { return own.from(place.offset); };
  }

  NORMOPS_INLINE void set(int64_t first, const Entry& entry) const {
    const auto fields = reinterpret<std::array<V, kFields>>(entry);
    unrolled<kFields>(
        [&](int field) NORMOPS_BODY { store_vector(data + field * pitch + first, fields[field]); });
  }
};

// Merges consecutive sets of `width` states into the first set. Halving makes the rounding error
// grow with the logarithm of their number.
template <class V, class State>
__attribute__((noinline)) void merge_sets(Entries<V, State> states, int64_t sets, int64_t width) {
  for (int64_t half = 0; sets > 1; sets = half) {
    half = (sets + 1) / 2;
    const int64_t count = (sets - half) * width;
    for (int64_t i = 0; i < count; i += kWidth<V>) {
      const State own = states.from(i);
      const State both = merge(own, states.from(half * width + i));
      states.set(i, first_lanes<V>(lanes_for<V>(count - i), both, own));
    }
  }
}

// Reorders [lines, span] entries to [span, lines].
template <class V>
__attribute__((noinline)) void regroup(Table to, Table from, int fields, int64_t lines,
                                       int64_t span) {
  using S = ScalarOf<V>;
  for (int field = 0; field < fields; ++field) {
    S* sets = static_cast<S*>(to.data) + field * to.pitch;
    const S* strands = static_cast<const S*>(from.data) + field * from.pitch;
    // The last lines go first, so that what a vector writes past its set is overwritten.
    for (int64_t line = (lines - 1) / kWidth<V> * kWidth<V>; line >= 0; line -= kWidth<V>) {
      for (int64_t first = 0; first < span; first += kWidth<V>) {
        V square[kWidth<V>];
        unrolled<kWidth<V>>([&](int i) NORMOPS_BODY {
          square[i] = load_vector<V>(strands + std::min(line + i, lines - 1) * span + first);
        });
        transpose(square);
        unrolled<kWidth<V>>([&](int i) NORMOPS_BODY {
          if (first + i < span) {
            store_vector(sets + (first + i) * lines + line, square[i]);
          }
        });
      }
    }
  }
}

// From the states of a tile's strands, which it may overwrite, to those of its lines.
template <class V, class State>
Entries<V, State> merge_strands(Entries<V, State> states, const Geometry& shape, Room& room) {
  if (shape.span == 1) {
    return states;
  }
  const int64_t lines = shape.lines();
  if (lines > 1) {
    const auto by_line = std::exchange(states, Entries<V, State>::made_in(room));
    regroup<V>(states.table(), by_line.table(), states.kFields, lines, shape.span);
  }
  merge_sets(states, shape.span, lines);
  return states;
}

template <class V>
__attribute__((noinline)) void repeat_each(Table to, Table from, int fields, int64_t lines,
                                           int64_t span) {
  using S = ScalarOf<V>;
  for (int field = 0; field < fields; ++field) {
    S* strands = static_cast<S*>(to.data) + field * to.pitch;
    const S* values = static_cast<const S*>(from.data) + field * from.pitch;
    for (int64_t line = 0; line < lines; ++line, strands += span) {
      const V value = splat<V>(values[line]);
      for (int64_t i = 0; i < span; i += kWidth<V>) {
        store_vector(strands + i, value);  // the next line overwrites what goes too far
      }
    }
  }
}

// Gives each of a tile's strands the entry of its line.
template <class V, class Entry>
Entries<V, Entry> for_strands(Entries<V, Entry> by_line, const Geometry& shape, Room& room) {
  if (shape.span == 1) {
    return by_line;
  }
  const auto by_strand = Entries<V, Entry>::made_in(room);
  repeat_each<V>(by_strand.table(), by_line.table(), by_line.kFields, shape.lines(), shape.span);
  return by_strand;
}

}  // namespace normops::cpu::NORMOPS_ISA
