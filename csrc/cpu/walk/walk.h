// Runs an op (see op.h) over an [outer, reduced, inner] array.
#pragma once

#include "cpu/walk/columns.h"
#include "cpu/walk/kept_columns.h"
#include "cpu/walk/rows.h"
#include "cpu/walk/rows_abreast.h"
#include "cpu/walk/short_rows.h"

namespace normops::cpu::NORMOPS_ISA {

// How an op takes short lines: contiguous rows of kFrom to kTo elements abreast, and otherwise
// samples of up to kTransposed by transposition. Each op has its measured limits.
template <int64_t kFrom, int64_t kTo, int64_t kTransposed = kUsuallyTransposed>
struct ShortLengths {
  static_assert(kTransposed <= kShortSample, "the stack arrays hold no more");
  static constexpr int64_t kLeastAbreast = kFrom, kMostAbreast = kTo, kMostTransposed = kTransposed;
};

// For a map with little arithmetic. With a gradient and wide elements, four rows at a time soon
// lose to one.
template <class T, bool kReadsGrad>
using LightMapLengths =
    ShortLengths<kWidth<VectorFor<T>>, (kReadsGrad && sizeof(T) > 2) ? kUsuallyTransposed : 112>;

// The choice ignores `outer`, so that a sample's result does not depend on the batch.
template <class Short, class Op, class Io>
void walk(const Geometry& geometry, const Io& io, const Op& op) {
  using V = typename Io::V;
  static_assert(Short::kLeastAbreast >= kWidth<V>);
  static_assert(!Op::kMaps || Short::kMostAbreast <= kMapSteps,
                "a batch's values must fit the stack");
  if (geometry.inner < kWidth<V>) {
    const int64_t sample = geometry.reduced * geometry.inner;
    // float64 is not worth the compile time.
    if constexpr (kIsFloat32<V> && Short::kLeastAbreast <= Short::kMostAbreast) {
      if (geometry.inner == 1 && sample >= Short::kLeastAbreast && sample <= Short::kMostAbreast) {
        return walk_rows_abreast(geometry, io, op);
      }
    }
    if (sample <= Short::kMostTransposed) {
      walk_short_rows(geometry, io, op);
    } else if (geometry.inner > 1) {
      walk_rows(geometry, io, op, PackedLanes<V>(geometry.inner));
    } else if constexpr (Op::kMaps) {
      walk_rows(geometry, io, op, PlainLanes<V>{});
    } else {
      op.reduce_rows(geometry, io);
    }
  } else if (geometry.reduced <= kColumnRows) {
    walk_whole_columns</*kIsTall=*/false>(geometry, io, op);
  } else if (is_small_sample<Op, Io>(geometry)) {
    if constexpr (can_write_flat<Op, Io>()) {
      if (should_write_flat<V>(geometry)) {
        return walk_flat_columns(geometry, io, op);
      }
    }
    walk_whole_columns</*kIsTall=*/true>(geometry, io, op);
  } else {
    if constexpr (Op::kHasShortcut) {
      if (should_keep_columns<Io>(geometry)) {
        return walk_kept_columns(geometry, io, op);
      }
    }
    walk_column_tiles(geometry, TileBuffers<Io>{io}, op);
  }
}

}  // namespace normops::cpu::NORMOPS_ISA
