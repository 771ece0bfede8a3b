// Lanes across samples, for those that are too small to fill vectors themselves.
#pragma once

#include "cpu/walk/tiny_rows.h"
#include "cpu/walk/transposed_rows.h"

namespace normops::cpu::NORMOPS_ISA {

// Takes the first contiguous rows without a Batch, if it can, and returns how many. The arithmetic
// is a Batch's, so that a row has the same bits wherever it lies.
template <class Op, class Io>
int64_t walk_held_rows(const Geometry geometry, const Io& io, const Op& op) {
  using V = typename Io::V;
  if constexpr (kIsFloat32<V>) {  // float64 is not worth the compile time
    int64_t taken = 0;
    const auto walk_tiny = [&](auto tiny) {
      taken = walk_tiny_rows<tiny.value>(geometry.outer, io, op);
    };
    if (with_tiny_length<V, kMostUnrolled<Op, V>>(geometry.reduced, walk_tiny)) {
      return taken;
    }
  }
  if constexpr (!Op::kMaps) {
    return reduce_transposed_rows(geometry, io.source, op);
  } else {
    return 0;
  }
}

template <class Op, class Io>
void walk_short_rows(const Geometry geometry, const Io io, const Op& op) {
  using V = typename Io::V;
  const int64_t inner = geometry.inner;
  const int64_t first = inner == 1 ? walk_held_rows(geometry, io, op) : 0;
  const int64_t samples = geometry.outer - first;
  for_each_batch<V>(first, samples, geometry.reduced * inner, [&](const Batch<V>& batch) {
    typename Batch<V>::Columns source;
    typename Batch<V>::Columns grad;
    batch.gather(source, io.source);
    if (io.grad != nullptr) {
      batch.gather(grad, io.grad);
    }
    for (int64_t column = 0; column < inner; ++column) {
      const auto line = [&](int64_t strip) NORMOPS_BODY {
        return std::pair{
            batch.slice(strip, column, inner, geometry.reduced),
            Slots{batch.first_of(strip) * inner + column, inner, batch.lanes_of(strip)}};
      };
      run_batch(op, batch.strips(), geometry.reduced, line, columns_as_buffers(source, grad));
    }
    if constexpr (Op::kMaps) {
      batch.scatter(io.result, source);
    }
  });
}

}  // namespace normops::cpu::NORMOPS_ISA
