// How a problem is cut into tiles: a pure function of the problem, the op and the machine.
//
// Whatever sets the order of a sum is taken from one line's shape alone. So a result has the same
// bits in any batch, at any thread count and with any cache.
#pragma once

#include "cpu/tile.h"

namespace normops::cpu {

// Of the adjacent elements in a tile that is transposed.
inline constexpr int64_t kMostTransposed = 47;

// What the plan must know of an op.
struct Needs {
  // These follow from its pass and its problem.
  int lanes = 0, value_bytes = 0;  // of its vectors
  int state_fields = 0, factor_fields = 0;
  bool writes = false;

  int table_fields = 40;  // of all the tables that one stage makes
  bool folds = true;
  bool is_exact = false;       // nothing is rounded, so that tiles may be long
  bool joins_strands = false;  // its fold treats all strands of a line alike
  bool keeps = false;          // it leaves a value for each element from the fold to the write...
  bool keeps_for_itself = false;  // ...and needs room for them within a stage too...
  bool keeps_parts = false;       // ...also where a strand in a tile is only part of a line
  bool remembers_parts = false;   // the write needs the states that the fold gave such parts
  // The gradients of a bias and a weight in this role. The write leaves their terms in `memory`.
  Buffer<void> sums[2];
  Role summed = Role::PerChannel;

  int sum_count() const { return (sums[0] ? 1 : 0) + (sums[1] ? 1 : 0); }
  bool sums_channels() const { return sum_count() > 0 && summed == Role::PerChannel; }
  bool sums_positions() const { return sum_count() > 0 && summed == Role::PerPosition; }
};

struct Machine {
  int threads;
  int64_t cache_bytes;  // of the last level, or 0 if unknown
};

// Where values wait between the fold and the write.
enum class Keeping : uint8_t {
  Nowhere,  // they are computed again
  InTile,   // in the thread's scratch, since a tile is written right after its fold
  InResult,
  InUnit,
};

// A unit is some whole lines, and so can be finished alone. Its tiles are `pieces` ranges of its
// strands, times `bands` ranges of their elements. A unit of several lines is a single piece.
//
// A batch is consecutive units of one sample, which add to the same sums of positions, and so are
// taken in order. Without such sums it is one unit.
struct Plan {
  Regime regime;
  Keeping keeping;
  bool streams;           // whether the result bypasses the cache
  bool is_written_soon;   // whether a unit's result would stay in cache from its fold to its write
  bool joins;             // whether the fold takes the strands of a line as one row
  bool remembers;         // whether tiles have a `memory`
  bool splits_units;      // whether threads share a unit's tiles, since there are too few units
  int64_t block_strands;  // no unit crosses a multiple of this
  int64_t wave_strands;   // are finished at a time, which bounds the `memory`
  int64_t unit_strands, tile_strands, tile_length;
  int64_t pieces, bands;
  int64_t batch_units;

  bool transposes() const { return regime == Regime::ShortRows || regime == Regime::NarrowColumns; }
  int64_t tiles() const { return pieces * bands; }
  int64_t units_in(int64_t strands) const;
  int64_t batches_in(int64_t strands, int64_t samples) const;
};

Plan plan_for(const Problem& problem, const Needs& needs, const Machine& machine);

}  // namespace normops::cpu
