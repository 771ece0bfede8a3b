// Runs an op (see op.h) over an [outer, reduced, inner] array.
#pragma once

#include "cpu/walk/columns.h"
#include "cpu/walk/rows.h"
#include "cpu/walk/short_rows.h"

namespace normops::cpu::NORMOPS_ISA {

// The choice ignores `outer`, so that a sample's result does not depend on the batch.
//
// Up to kTransposed elements in a sample, transposing costs less than merging across lanes. More
// merges or a dearer finish move it up.
template <int64_t kTransposed = kAlwaysTransposed, class Op, class Io>
void walk(const Geometry& geometry, const Io& io, const Op& op) {
  static_assert(kTransposed <= kShortSample);
  using V = typename Io::V;
  if (geometry.inner < kWidth<V>) {
    if (geometry.reduced * geometry.inner <= kTransposed) {
      walk_short_rows(geometry, io, op);
    } else if (geometry.inner > 1) {
      walk_rows(geometry, io, op, PackedLanes<V>(geometry.inner));
    } else if constexpr (Op::kMaps) {
      walk_rows(geometry, io, op, PlainLanes<V>{});
    } else {
      op.reduce_rows(geometry, io);
    }
  } else if (geometry.reduced <= kColumnRows) {
    walk_short_columns(geometry, io, op);
  } else {
    walk_column_tiles(geometry, io, op);
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
