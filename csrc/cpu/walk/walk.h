// Runs an op (see op.h) over an [outer, reduced, inner] array.
#pragma once

#include "cpu/walk/columns.h"
#include "cpu/walk/rows.h"
#include "cpu/walk/short_rows.h"

namespace normops::cpu::NORMOPS_ISA {

// The choice ignores `outer`, so that a sample's result does not depend on the batch.
//
// Up to kTransposed elements in a sample, transposing costs less than merging across lanes. More
// merges or a dearer finish move it up. Only plain rows, which merge in batches, can have it lower.
template <int64_t kTransposed = kUsuallyTransposed, class Op, class Io>
void walk(const Geometry& geometry, const Io& io, const Op& op) {
  static_assert(kTransposed <= kShortSample);
  using V = typename Io::V;
  if (geometry.inner < kWidth<V>) {
    constexpr auto kTransposedIfPacked = std::max<int64_t>(kTransposed, kUsuallyTransposed);
    const int64_t transposed = geometry.inner == 1 ? kTransposed : kTransposedIfPacked;
    if (geometry.reduced * geometry.inner <= transposed) {
      walk_short_rows(geometry, io, op);
    } else if (geometry.inner > 1) {
      walk_rows(geometry, io, op, PackedLanes<V>(geometry.inner));
    } else if constexpr (Op::kMaps) {
      walk_rows(geometry, io, op, PlainLanes<V>{});
    } else {
      op.reduce_rows(geometry, io);
    }
  } else if (geometry.reduced <= kColumnRows) {
    walk_whole_columns</*kPrefetches=*/false>(geometry, io, op);
  } else if (is_small_sample<Op, Io>(geometry)) {
    walk_whole_columns</*kPrefetches=*/true>(geometry, io, op);
  } else {
    walk_column_tiles(geometry, io, op);
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
