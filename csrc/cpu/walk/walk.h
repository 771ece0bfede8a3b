// Runs an op (see op.h) over an [outer, reduced, inner] array.
#pragma once

#include "cpu/walk/columns.h"
#include "cpu/walk/rows.h"
#include "cpu/walk/short_rows.h"

namespace normops::cpu::NORMOPS_ISA {

// The choice ignores `outer`, so that a sample's result does not depend on the batch.
template <class Op, class Io>
void walk(const Geometry& geometry, const Io& io, const Op& op) {
  if (geometry.inner < kWidth<typename Io::V>) {
    if (geometry.reduced * geometry.inner <= kShortSample) {
      walk_short_rows(geometry, io, op);
    } else {
      walk_rows(geometry, io, op);
    }
  } else if (geometry.reduced <= kColumnRows) {
    walk_short_columns(geometry, io, op);
  } else {
    walk_column_tiles(geometry, io, op);
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
